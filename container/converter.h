/* The settings of a conversion, which the public interface calls a sluice_converter. */
#ifndef CONTAINER_CONVERTER_H
#define CONTAINER_CONVERTER_H

#include "sluice/convert.h"

/* All zeros are the defaults. */
struct sluice_converter {
    sluice_convert_options options;
    sluice_switch rotation;
};

#endif
