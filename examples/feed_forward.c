/*
 * The middle of a rotated, quantised feed-forward block, with no Python at run time.
 *
 *   spinkernels export swiglu+hadamard+quantize --size 1024 --dtype float32 \
 *       --target aarch64-linux-gnu --name rotate_int8 -o build
 *   aarch64-linux-gnu-gcc -std=c99 -static -Ibuild examples/feed_forward.c build/rotate_int8.o \
 *       -lm -o build/feed_forward
 *   qemu-aarch64 build/feed_forward
 */
#include <math.h>
#include <stdio.h>

#include "rotate_int8.h"

enum { ROWS = 2, SIZE = 1024 };

static float gate[ROWS * SIZE], up[ROWS * SIZE], scales[ROWS];
static int8_t values[ROWS * SIZE];
static char scratch[ROTATE_INT8_SCRATCH_BYTES];

int main(void) {
    for (int i = 0; i < ROWS * SIZE; i++) {
        gate[i] = 2 * sinf((float)i);
        up[i] = cosf((float)(i * i % 97));
    }

    int status = rotate_int8(gate, up, values, scales, ROWS, scratch);
    if (status != 0) {
        fprintf(stderr, "rotate_int8 returned %d\n", status);
        return 1;
    }

    /* The transform is a rotation, so a row keeps its length. */
    for (int row = 0; row < ROWS; row++) {
        double before = 0, after = 0;
        for (int i = row * SIZE; i < (row + 1) * SIZE; i++) {
            before += pow(gate[i] / (1 + exp(-gate[i])) * up[i], 2);
            after += pow(values[i] * scales[row], 2);
        }
        printf("row %d: length %.2f before, %.2f after\n", row, sqrt(before), sqrt(after));
    }
    return 0;
}
