/* Carrying weights of 4 bits over to a type that holds their codes, without loss. */
#ifndef CONVERT_REPACK_H
#define CONVERT_REPACK_H

#include "container/weights.h"
#include "sluice/common.h"

/* w = scale * (level - zero / 16), with the levels of the type that they are packed as. */
typedef struct {
    const uint8_t *codes;   /* [rows][columns], each 0 to 15 */
    const uint16_t *scales; /* [rows][groups], f16, where groups = ceil(columns / group_size) */
    const uint8_t *zeros;   /* [rows][groups], in sixteenths; NULL for a type without them */
    uint32_t rows, columns;
    uint32_t group_size; /* a multiple of the size of the type's parts, or no less than `columns` */
} coded_rows;

/* Writes matrix_bytes(type, rows, columns) bytes. Refuses a scale that is not finite. */
bool repack_codes(weight_type type, const coded_rows *source, void *encoded, sluice_error *error);

#endif
