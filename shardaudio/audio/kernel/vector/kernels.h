/* All that is compiled once for each WIDTH. */
#include "transforms.h"

#include "../mp3/synthesis.h"
#include "../resample/blocks.h"
