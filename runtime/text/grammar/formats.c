/* The formats of strings, as regular expressions. */
#include "runtime/text/grammar/compiler.h"

/* RFC 3339, without the year 0 and leap seconds, which most readers refuse. */
#define MULTIPLE_OF_4 "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d\\d\\d|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define LEAP_YEAR "(\\d\\d" MULTIPLE_OF_4 "|" MULTIPLE_OF_4 "00)"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d+)?([Zz]|[+-]" CLOCK ")"
#define HOURS "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DAYS "(\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)"

/* RFC 1123, and RFC 5321 without quoted names and addresses in brackets. */
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"

/* RFC 3986. */
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(count) "(" GROUP ":){" #count "}"
#define UP_TO(count) "(" GROUP "(:" GROUP "){0," #count "})?::"
#define IPV6                                                                                                 \
    "((" GROUPS(6) "|::" GROUPS(5) "|" UP_TO(0) GROUPS(4) "|" UP_TO(1) GROUPS(3) "|" UP_TO(2)                \
        GROUPS(2) "|" UP_TO(3) GROUPS(1) "|" UP_TO(4) ")(" GROUP ":" GROUP "|" IPV4 ")|" UP_TO(5) GROUP      \
        "|" UP_TO(6) ")"
#define URI_CHARACTER(others) "([\\w.~!$&'()*+,;=" others "-]|%" HEX HEX ")"
#define AUTHORITY "//(" URI_CHARACTER(":") "*@)?(\\[" IPV6 "\\]|" URI_CHARACTER("") "*)(:\\d*)?"
#define PATH "(/" URI_CHARACTER(":@/") "*)?"
#define QUERY_AND_FRAGMENT "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define AFTER_SCHEME(first_segment)                                                                          \
    "(" AUTHORITY PATH "|/(" URI_CHARACTER(":@") "+" PATH ")?|" first_segment "+" PATH "|"                   \
                                                 ")" QUERY_AND_FRAGMENT
#define URI "[A-Za-z][A-Za-z0-9+.-]*:" AFTER_SCHEME(URI_CHARACTER(":@"))

/* RFC 9562. */
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

static const string_format_rule FORMATS[] = {
    {"date-time", DATE "[Tt]" TIME, 0},
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|\\d+W)", 0},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+", 254},
    {"hostname", LABEL "(\\." LABEL ")*", 253},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"uri", URI, 0},
    {"uri-reference", URI "|" AFTER_SCHEME(URI_CHARACTER("@")), 0},
    {"json-pointer", "(/([^~/]|~[01])*)*", 0},
    {"uuid", UUID(HEX, HEX), 0},
    /* pydantic's. */
    {"uuid1", UUID("1", "[89ABab]"), 0},
    {"uuid3", UUID("3", "[89ABab]"), 0},
    {"uuid4", UUID("4", "[89ABab]"), 0},
    {"uuid5", UUID("5", "[89ABab]"), 0},
    {"uuid7", UUID("7", "[89ABab]"), 0},
    {"idn-email", NULL, 0},
    {"idn-hostname", NULL, 0},
    {"iri", NULL, 0},
    {"iri-reference", NULL, 0},
    {"regex", NULL, 0},
    {"relative-json-pointer", NULL, 0},
    {"uri-template", NULL, 0},
};

const string_format_rule *string_format_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(FORMATS[i].name, name) == 0)
            return &FORMATS[i];
    return NULL;
}
