/* Tensors that add nothing to a model, which only their values can tell. */
#ifndef CONVERT_FAMILY_REDUNDANT_H
#define CONVERT_FAMILY_REDUNDANT_H

#include "convert/source/checkpoint.h"

/* Compares the values of two matrices of one shape, however each is stored. Stops at the first difference. */
bool compare_matrices(const origin *inputs, const checkpoint *from, const source_tensor *left,
                      const source_tensor *right, bool *equal, sluice_error *error);

/* `zero` has a flag for each tensor, which is set for those to look at. It stays set for each that is the
 * bias of a matrix and holds only zeros. */
bool find_zero_biases(const origin *inputs, const checkpoint *from, bool *zero, sluice_error *error);

#endif
