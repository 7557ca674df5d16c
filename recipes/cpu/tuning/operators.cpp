// The operators of all additions. As one file, they instantiate torch's templates only once.

#ifdef FORGE_PRODUCTS
#include "products/linear_16bit.cpp"
#endif

#ifdef FORGE_QUANTIZED
#include "quantized/operators.cpp"
#endif
