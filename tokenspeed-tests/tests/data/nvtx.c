// A stand-in for a tool that NVTX injects. It prints each call.
#include <stdint.h>
#include <stdio.h>

typedef struct {
    uint16_t version, size;
    uint32_t category;
    int32_t color_type;
    uint32_t color;
    int32_t payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char* message;
} Attributes;

typedef struct {
    size_t size;
    int (*get_table)(int module, void**** table, unsigned* size);
} Callbacks;

static const char* create(const char* name) { return name; }
static void name_category(const char* domain, uint32_t id, const char* name) { printf("category %u %s\n", id, name); }
static int pop(const char* domain) { return printf("pop %s\n", domain); }
static int push(const char* domain, const Attributes* a) {
    if (a->size != sizeof *a || a->color_type != 1 || a->message_type != 1) return printf("bad attributes\n");
    return printf("push %s %s %x %u\n", domain, a->message, a->color, a->category);
}

int InitializeInjectionNvtx2(const Callbacks* (*get_exports)(uint32_t)) {
    void*** table;
    unsigned size;
    if (!get_exports(1)->get_table(5, &table, &size) || size != 16) return 0;
    *table[4] = push, *table[5] = pop, *table[8] = name_category, *table[12] = create;
    return 1;
}
