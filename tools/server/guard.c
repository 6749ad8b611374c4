#include "tools/server/guard.h"

#include <string.h>

static bool is_listed(const cli_list *list, const char *name) {
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->items[i], "*") || string_equal_ignoring_case(list->items[i], name))
            return true;
    return false;
}

static bool is_made_of(const char *text, const char *characters) {
    return text[strspn(text, characters)] == '\0';
}

/* Takes off the port and an IPv6 address's brackets. False if the value has no such shape. */
static bool host_name(const char *host, char *name, size_t capacity) {
    bool bracketed = host[0] == '[';
    size_t length = strcspn(host + bracketed, bracketed ? "]" : ":");
    const char *rest = host + bracketed + length;
    if (length == 0 || length >= capacity || (bracketed && *rest++ != ']'))
        return false;
    snprintf(name, capacity, "%.*s", (int)length, host + bracketed);
    return !rest[0] || (rest[0] == ':' && is_made_of(rest + 1, "0123456789"));
}

static bool is_ours(const server *owner, const char *name) {
    if (string_equal_ignoring_case(name, "localhost") ||
        string_equal_ignoring_case(name, owner->flags->host) || is_listed(&owner->flags->hosts, name))
        return true;
    /* DNS rebinding needs a name, so numeric addresses are safe. */
    bool ipv4 = is_made_of(name, "0123456789.");
    if (owner->listener.loopback)
        return (ipv4 && string_starts_with(name, "127.")) || !strcmp(name, "::1");
    return ipv4 || (strchr(name, ':') && is_made_of(name, "0123456789abcdefABCDEF:."));
}

bool guard_host(const server *owner, const char *host, api_error *error) {
    char name[256];
    return !host || (host_name(host, name, sizeof name) && is_ours(owner, name)) ||
           refuse(error, 403, "host_not_allowed",
                  "this server does not answer to the name '%.200s'; start it with --allow-host NAME", host);
}

bool guard_origin(const server *owner, const char *origin, const char *host, const char **shared,
                  api_error *error) {
    if (!origin)
        return true;
    const char *scheme_end = strstr(origin, "://");
    if (host && scheme_end && string_equal_ignoring_case(scheme_end + strlen("://"), host))
        return true;
    if (!is_listed(&owner->flags->origins, origin))
        return refuse(error, 403, "origin_not_allowed",
                      "pages from '%.200s' may not use this server; start it with --allow-origin ORIGIN",
                      origin);
    *shared = origin;
    return true;
}

/* Compares in constant time, so that timing does not reveal the key. */
static bool same_secret(const char *offered, const char *secret) {
    size_t offered_length = strlen(offered), length = strlen(secret);
    volatile unsigned char difference = offered_length != length;
    for (size_t i = 0; i < offered_length; i++)
        difference |= (unsigned char)(offered[i] ^ secret[i % length]);
    return difference == 0;
}

bool guard_key(const server *owner, const char *authorization, const char *x_api_key, api_error *error) {
    if (!owner->flags->api_key || (x_api_key && same_secret(x_api_key, owner->flags->api_key)))
        return true;
    char scheme[sizeof "Bearer "];
    snprintf(scheme, sizeof scheme, "%s", authorization ? authorization : "");
    return (authorization && string_equal_ignoring_case(scheme, "Bearer ") &&
            same_secret(authorization + strlen(scheme), owner->flags->api_key)) ||
           refuse(error, 401, "invalid_api_key",
                  "the API key is missing or wrong; send 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
}
