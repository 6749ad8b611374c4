/* A schedule, and up to five HTTP responses. The nth request gets the response that the schedule's nth digit
 * names, and any other a sound one. libcurl's transfers are replaced, so nothing reaches a network. */
#include <curl/curl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "convert/source/origin.h"
#include "tests/fuzz/harness.h"

#define ENDPOINT "https://hub.invalid"
#define TOKEN "hf_mock"
#define FILE_BYTES (330 * KIB)
#define UNWRITTEN 0xA5 /* in no response */
enum { MAX_SCHEDULE = 400, CHUNK = 16 << 10 };

static input_parts script;
static size_t requests;
static bool all_sound;
static double clock_seconds;

static struct {
    char *url, *range, *token, *location;
    bool head;
    curl_write_callback on_header, on_body;
    curl_xferinfo_callback on_progress;
    void *context;
} transfer;

/* ---- The surroundings ---- */

WRAPPER(char *, os_environment, const char *name) {
    if (strcmp(name, "HF_ENDPOINT") == 0)
        return string_copy(ENDPOINT);
    return strcmp(name, "HF_TOKEN") == 0 ? string_copy(TOKEN) : NULL;
}

WRAPPER(double, os_seconds, void) {
    return clock_seconds;
}

WRAPPER(void, os_sleep, uint64_t nanoseconds) {
    (void)nanoseconds;
    clock_seconds += 100;
}

static void set_text(char **place, const char *text) {
    free(*place);
    *place = text ? string_copy(text) : NULL;
}

WRAPPER(CURLcode, curl_easy_setopt, CURL *handle, CURLoption option, ...) {
    (void)handle;
    va_list value;
    va_start(value, option);
    if (option == CURLOPT_URL)
        set_text(&transfer.url, va_arg(value, const char *));
    else if (option == CURLOPT_RANGE)
        set_text(&transfer.range, va_arg(value, const char *));
    else if (option == CURLOPT_XOAUTH2_BEARER)
        set_text(&transfer.token, va_arg(value, const char *));
    else if (option == CURLOPT_NOBODY || option == CURLOPT_HTTPGET)
        transfer.head = option == CURLOPT_NOBODY;
    else if (option == CURLOPT_HEADERFUNCTION)
        transfer.on_header = va_arg(value, curl_write_callback);
    else if (option == CURLOPT_WRITEFUNCTION)
        transfer.on_body = va_arg(value, curl_write_callback);
    else if (option == CURLOPT_XFERINFOFUNCTION)
        transfer.on_progress = va_arg(value, curl_xferinfo_callback);
    else if (option == CURLOPT_WRITEDATA)
        transfer.context = va_arg(value, void *);
    va_end(value);
    return CURLE_OK;
}

WRAPPER(CURLcode, curl_easy_getinfo, CURL *handle, CURLINFO info, ...) {
    (void)handle;
    assert_int_equal(info, CURLINFO_REDIRECT_URL);
    va_list value;
    va_start(value, info);
    *va_arg(value, char **) = transfer.location;
    va_end(value);
    return CURLE_OK;
}

/* ---- Responses ---- */

/* As libcurl, makes the address absolute if it can. */
static void note_location(const char *line, size_t size) {
    char *target = string_copy_bytes(line, size), *absolute = NULL;
    target[strcspn(target, "\r\n")] = '\0';
    CURLU *url = curl_url();
    if (!curl_url_set(url, CURLUPART_URL, transfer.url, 0) &&
        !curl_url_set(url, CURLUPART_URL, target, CURLU_NON_SUPPORT_SCHEME))
        curl_url_get(url, CURLUPART_URL, &absolute, 0);
    set_text(&transfer.location, absolute ? absolute : target);
    curl_free(absolute);
    curl_url_cleanup(url);
    free(target);
}

/* Returns where the body starts, or NULL if no empty line ends the headers. */
static char *send_headers(char *at, char *end) {
    static const char location[] = "Location: ";
    bool redirects = end - at > 9 && at[9] == '3';
    for (char *next; (next = memchr(at, '\n', end - at)); at = next + 1) {
        size_t size = next + 1 - at;
        assert_int_equal(transfer.on_header(at, 1, size, transfer.context), size);
        if (redirects && string_starts_with(at, location))
            note_location(at + strlen(location), size - strlen(location));
        if (size <= 2)
            return next + 1;
    }
    return NULL;
}

static CURLcode send_body(char *bytes, size_t size) {
    for (size_t done = 0, count; !transfer.head && done < size; done += count) {
        count = min_u64(CHUNK, size - done);
        if (transfer.on_body(bytes + done, 1, count, transfer.context) != count)
            return CURLE_WRITE_ERROR;
    }
    return CURLE_OK;
}

/* A body that ends in '!' breaks off, and one that ends in '.' stalls. */
static CURLcode send_scripted(input_part response) {
    char *end = response.bytes + response.size, *body = send_headers(response.bytes, end);
    if (!body)
        return CURLE_RECV_ERROR;
    for (char *at = body; (at = memchr(at, UNWRITTEN, end - at));)
        *at = 0;
    CURLcode code = send_body(body, end - body);
    clock_seconds += end[-1] == '.' ? 100 : 0;
    if (!code && transfer.on_progress(transfer.context, 0, end - body, 0, 0))
        return CURLE_ABORTED_BY_CALLBACK;
    return !code && end[-1] == '!' ? CURLE_PARTIAL_FILE : code;
}

static char *contents(void) {
    static char bytes[FILE_BYTES];
    for (size_t i = bytes[1] ? FILE_BYTES : 0; i < FILE_BYTES; i++)
        bytes[i] = (char)(i % 127);
    return bytes;
}

static CURLcode send_sound(void) {
    char text[256] = "HTTP/1.1 302 Found\nX-Repo-Commit: 0123456789abcdef0123456789abcdef01234567\n"
                     "X-Linked-ETag: a\nLocation: https://cdn.invalid/a?signature=secret\n\n";
    uint64_t first = 0, end = 0;
    if (!transfer.head) {
        char *rest;
        first = min_u64(strtoull(transfer.range, &rest, 10), FILE_BYTES);
        end = min_u64(strtoull(rest + 1, NULL, 10) + 1, FILE_BYTES);
        snprintf(text, sizeof text, "HTTP/1.1 %d\nContent-Range: bytes %" PRIu64 "-%" PRIu64 "/%d\n\n",
                 first < end ? 206 : 416, first, end - 1, (int)FILE_BYTES);
    }
    send_headers(text, text + strlen(text));
    return send_body(contents() + first, saturating_sub(end, first));
}

/* Asks libcurl's own parser where the request would go. */
static void check_request(void) {
    char *scheme, *host, *port;
    CURLU *url = curl_url();
    assert_false(curl_url_set(url, CURLUPART_URL, transfer.url, 0));
    assert_false(curl_url_get(url, CURLUPART_SCHEME, &scheme, 0));
    assert_false(curl_url_get(url, CURLUPART_HOST, &host, 0));
    assert_false(curl_url_get(url, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT));
    assert_string_equal(scheme, "https");
    assert_true(!transfer.token || (string_equal_ignoring_case(host, "hub.invalid") && !strcmp(port, "443")));
    assert_true(transfer.head == !transfer.range);
    curl_free(scheme), curl_free(host), curl_free(port);
    curl_url_cleanup(url);
}

WRAPPER(CURLcode, curl_easy_perform, CURL *handle) {
    (void)handle;
    check_request();
    set_text(&transfer.location, NULL);
    size_t scheduled = min_u64(script.of[0].size, MAX_SCHEDULE), number = requests++;
    assert_true(number < scheduled + 100); /* sound answers bring it to an end */
    size_t choice = number < scheduled ? (uint8_t)script.of[0].bytes[number] % MAX_INPUT_PARTS : 0;
    if (choice == 0 || choice >= script.count)
        return send_sound();
    all_sound = false;
    return send_scripted(script.of[choice]);
}

/* ---- Reading ---- */

static bool read_range(const origin_file *file, uint64_t offset, size_t size, sluice_error *error) {
    if (offset >= file->size)
        return true;
    size = min_u64(size, file->size - offset);
    char *data = memset(malloc(size), UNWRITTEN, size);
    bool ok = origin_read(file, offset, data, size, error);
    assert_true(!ok || !memchr(data, UNWRITTEN, size));
    assert_true(!all_sound || memcmp(data, contents() + offset, size) == 0);
    free(data);
    return ok;
}

static void check_note(void *context, const char *line) {
    (void)context;
    assert_null(strstr(line, "signature=secret"));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    script = parts_split(data, size);
    requests = 0, clock_seconds = 0, all_sound = true;
    sluice_error error = {0};
    sluice_monitor monitor = {.note = check_note};
    parallel_job *parallel = parallel_job_create(&monitor, &error);
    origin *hub = origin_create("hf:org/model", parallel, &error);
    const origin_file *file = NULL;
    bool ok =
        hub && origin_open(hub, "a.safetensors", &file, &error) &&
        (!file || (read_range(file, 3, 70 * KIB, &error) && read_range(file, 256 * KIB - 5, 10, &error)));
    if (!accepted(ok, &error))
        check_note(NULL, error.message);
    assert_true(!all_sound || (ok && file && file->size == FILE_BYTES));
    origin_free(hub);
    parallel_job_free(parallel);
    parts_free(&script);
    return 0;
}
