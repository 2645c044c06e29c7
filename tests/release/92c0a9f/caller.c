/* Uses every name in the header that this release exports. It exits with the line of a failed check. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define CHECK(condition) if (!(condition)) return __LINE__

static int32_t (*const run)(const float *, float *, float *, int32_t *, const void *, void *,
                            staged_parallel_for, void *) = model_run;

static void backwards(void *pool, staged_task task, void *launch, int32_t count) {
    while (count--)
        task(launch, count, count % *(int *)pool);
}

int main(void) {
    static float x[4][8], total[8], y[4][8];
    static int32_t best[4];
    int threads = 3;
    char *weights = malloc(MODEL_WEIGHTS_BYTES);
    void *workspace = malloc(MODEL_WORKSPACE_BYTES(threads));
    FILE *file = fopen("model.weights", "rb");

    CHECK(STAGED_OK == 0 && STAGED_OUT_OF_RANGE == 1);
    CHECK(STAGED_MISALIGNED == 2 && STAGED_WRONG_WEIGHTS == 3);
    CHECK(MODEL_INPUT0_BYTES == sizeof x && MODEL_DONATED1_BYTES == sizeof total);
    CHECK(MODEL_OUTPUT2_BYTES == sizeof y && MODEL_OUTPUT3_BYTES == sizeof best);
    CHECK(file && fread(weights, MODEL_WEIGHTS_BYTES, 1, file) == 1 && fgetc(file) == EOF);
    CHECK(fread(x, sizeof x, 1, stdin) == 1);

    CHECK(run(*x, total, *y, best, weights, workspace, NULL, NULL) == STAGED_OK);
    CHECK(run(*x, total, *y, best, weights, workspace, backwards, &threads) == STAGED_OK);
    fwrite(y, sizeof y, 1, stdout);
    fwrite(best, sizeof best, 1, stdout);
    fwrite(total, sizeof total, 1, stdout);

    CHECK(run(NULL, total, *y, best, weights, workspace, NULL, NULL) == STAGED_MISALIGNED);
    x[0][0] = 1e9f;
    CHECK(run(*x, total, *y, best, weights, workspace, NULL, NULL) == STAGED_OUT_OF_RANGE);
    memset(weights, 0, MODEL_WEIGHTS_BYTES);
    CHECK(run(*x, total, *y, best, weights, workspace, NULL, NULL) == STAGED_WRONG_WEIGHTS);
    return 0;
}
