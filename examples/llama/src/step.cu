// The GPU side of step.rs.
// module: step sm_80

// `cursor` is the position of the current token, and then the number of tokens so far. An embedding
// has `words` words of 32 bits.
extern "C" __global__ void begin_step(const unsigned* embeddings, const int* next, unsigned* row,
                                      int* cursor, int* tokens, int words) {
    const int token = max(*next, 0);
    for (int at = threadIdx.x; at < words; at += blockDim.x) {
        row[at] = embeddings[size_t(token) * words + at];
    }

    if (threadIdx.x > 0) return;
    const int position = cursor[1];
    tokens[position] = *next;
    cursor[0] = position;
    cursor[1] = position + 1;
}
