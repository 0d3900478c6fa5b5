/* Registers ops with onnxruntime from a table, and gives each node its kernel and attributes.
 *
 * The same code serves opwright.InferenceSession, where Python fills in the table, and the
 * libraries of `opwright build`, where the table is compiled in. It knows no op.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

typedef intptr_t word;
typedef struct OrtStatus status; /* NULL for success */

/* ---- The table. These mirror the records in table.py. Each list ends with NULL. ---- */

enum kind { INT, FLOAT, STRING, INTS, FLOATS, KINDS };

struct operand {
    word type, characteristic, memory;
};

struct attribute {
    const char *name;
    word kind, default_count;
    const void *default_value;
    const char **choices;
    const char *if_absent, *if_mistyped, *if_not_a_choice;
};

struct kernel {
    const char *present_inputs;
    const char **strings;
    const word *by_instruction_set;
};

struct signature {
    const struct operand **inputs, **outputs;
    const struct kernel **kernels;
    status *(*provide_kernel)(const word *state, const char *present_inputs, word *compute);
    const char *if_no_kernel;
};

struct op {
    const char **names, *provider;
    const struct attribute **attributes;
    const struct signature **signatures;
    word is_variadic, in_place;
    void (*infer_shapes)(const word *api, void *context);
    const char *if_on_cuda;
};

struct domain {
    const char *name, *mark, *if_marked;
    const struct op **ops;
};

/* Weak, so that a built library's own definition takes its place. */
__attribute__((weak)) const struct domain **opwright_table;

static size_t length(const void *list) {
    size_t count = 0;
    while (((const void *const *)list)[count]) count++;
    return count;
}

/* ---- onnxruntime's C API: positions in its append-only table of functions. ---- */

enum { API_VERSION = 18, INVALID_ARGUMENT = 2 };

enum slot {
    CreateStatus = 0,
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    CreateMemoryInfo = 68,
    KernelInfoGetAttribute_float = 85,
    KernelInfoGetAttribute_int64 = 86,
    KernelInfoGetAttribute_string = 87,
    ReleaseStatus = 93,
    ReleaseMemoryInfo = 94,
    AddSessionConfigEntry = 130,
    ReleaseAllocator = 132,
    KernelInfoGetAttributeArray_float = 162,
    KernelInfoGetAttributeArray_int64 = 163,
    KernelInfo_GetInputCount = 230,
    KernelInfo_GetOutputCount = 231,
    KernelInfo_GetInputName = 232,
    HasSessionConfigEntry = 237,
    KernelInfoGetConstantInput_tensor = 249,
    KernelContext_GetAllocator = 253,
};

/* Every parameter of these functions travels in a register, so unused ones do no harm. */
#define CALL(api, slot, a, b, c, d) \
    ((status * (*)(word, word, word, word))(api)[slot])((word)(a), (word)(b), (word)(c), (word)(d))

#define TRY(expression)                 \
    do {                                \
        status *failure = (expression); \
        if (failure) return failure;    \
    } while (0)

static status *fail(const word *api, const char *message) {
    return CALL(api, CreateStatus, INVALID_ARGUMENT, message, 0, 0);
}

static status *out_of_memory(const word *api) { return fail(api, "opwright: out of memory"); }

/* ---- Running a node. These mirror `State` and `Failure` in machine/abi.py. ---- */

enum {
    STATE_COMPUTE,
    STATE_API,
    STATE_REPORT,
    STATE_IF_ON_CUDA,
    STATE_CONSTANT_INPUTS,
    STATE_KEPT,
    STATE_ATTRIBUTES,
};
enum { FAILURE_TEXT = -1, FAILURE_ORT_STATUS = -2 };

struct failure {
    void *payload;
    int32_t kind;
};

static status *report(const word *api, struct failure *failure) {
    status *result =
        failure->kind == FAILURE_ORT_STATUS ? failure->payload : fail(api, failure->payload);
    if (failure->kind == FAILURE_TEXT || failure->kind == FAILURE_ORT_STATUS) free(failure);
    return result;
}

/* A kernel cannot list its session's providers, but it can ask for their allocators. */
static int has_cuda_allocator(const word *api, void *context) {
    enum { ARENA = 1, DEFAULT_MEMORY = 0, MOST_DEVICES = 16 };
    status *(*describe)(const char *, int, int, int, void **) = (void *)api[CreateMemoryInfo];
    void *memory, *allocator = NULL;
    for (int device = 0; device < MOST_DEVICES && !allocator; device++) {
        status *failure = describe("Cuda", ARENA, device, DEFAULT_MEMORY, &memory);
        if (!failure) {
            failure = CALL(api, KernelContext_GetAllocator, context, memory, &allocator, 0);
            CALL(api, ReleaseMemoryInfo, memory, 0, 0, 0);
        }
        if (failure) CALL(api, ReleaseStatus, failure, 0, 0, 0);
    }
    if (allocator) CALL(api, ReleaseAllocator, allocator, 0, 0, 0);
    return allocator != NULL;
}

static status *compute(word *state, void *context) {
    const word *api = (const word *)state[STATE_API];
    _Atomic word *if_on_cuda = (_Atomic word *)&state[STATE_IF_ON_CUDA];
    const char *refusal = (const char *)*if_on_cuda;
    if (refusal && has_cuda_allocator(api, context)) return fail(api, refusal);
    if (refusal) *if_on_cuda = 0;
    return ((status * (*)(word *, void *)) state[STATE_COMPUTE])(state, context);
}

/* ---- Reading a node's attributes into its state. ---- */

struct node {
    const word *api;
    const void *info;
    word *state;
    size_t state_words;
};

/* Makes room for an attribute's value. Every element takes a word, except a string's bytes. */
static void *append(struct node *node, size_t index, enum kind kind, size_t count) {
    size_t place = node->state_words, words = kind == STRING ? count / sizeof(word) + 1 : count;
    word *state = realloc(node->state, (place + words) * sizeof(word));
    if (!state) return NULL;
    state[STATE_ATTRIBUTES + 2 * index] = (word)place;
    state[STATE_ATTRIBUTES + 2 * index + 1] = (word)count;
    node->state = state;
    node->state_words += words;
    return memset(state + place, 0, words * sizeof(word));
}

static status *append_integer(struct node *node, size_t index, word number) {
    word *value = append(node, index, INT, 1);
    if (!value) return out_of_memory(node->api);
    *value = number;
    return NULL;
}

static const char *string_at(const struct node *node, size_t index) {
    return (const char *)(node->state + node->state[STATE_ATTRIBUTES + 2 * index]);
}

static const enum slot READERS[KINDS] = {
    KernelInfoGetAttribute_int64,      KernelInfoGetAttribute_float,
    KernelInfoGetAttribute_string,     KernelInfoGetAttributeArray_int64,
    KernelInfoGetAttributeArray_float,
};

/* How many elements the node gives when the attribute is read as `kind`, or -1. */
static word given_count(const struct node *node, const char *name, enum kind kind) {
    size_t count = 1;
    word ignored;
    word *value = kind == INT || kind == FLOAT ? &ignored : NULL;
    status *failure = CALL(node->api, READERS[kind], node->info, name, value, &count);
    if (failure) CALL(node->api, ReleaseStatus, failure, 0, 0, 0);
    return failure ? -1 : (word)count - (kind == STRING);
}

/* onnxruntime reports absent and mistyped alike, and a default must not hide a mistyped value. */
static int is_mistyped(const struct node *node, const struct attribute *attribute, int is_given) {
    for (enum kind kind = 0; kind < KINDS; kind++) {
        if (kind == attribute->kind) continue;
        word count = given_count(node, attribute->name, kind);
        if (count > 0 || (count == 0 && !is_given)) return 1;
    }
    return 0;
}

/* ONNX stores floats, and kernels take doubles. The last goes first, since they share memory. */
static void widen(char *values, size_t count) {
    while (count--) {
        float narrow;
        memcpy(&narrow, values + count * sizeof narrow, sizeof narrow);
        double wide = narrow;
        memcpy(values + count * sizeof wide, &wide, sizeof wide);
    }
}

static status *read_attribute(struct node *node, size_t index, const struct attribute *attribute) {
    enum kind kind = (enum kind)attribute->kind;
    word given = given_count(node, attribute->name, kind);
    if (is_mistyped(node, attribute, given >= 0)) return fail(node->api, attribute->if_mistyped);
    if (given < 0 && attribute->if_absent) return fail(node->api, attribute->if_absent);

    size_t count = (size_t)(given < 0 ? attribute->default_count : given);
    char *value = append(node, index, kind, count);
    if (!value) return out_of_memory(node->api);
    if (given < 0) {
        memcpy(value, attribute->default_value, kind == STRING ? count : count * sizeof(word));
    } else if (count) {
        size_t capacity = count + (kind == STRING);
        TRY(CALL(node->api, READERS[kind], node->info, attribute->name, value, &capacity));
        if (kind == FLOAT || kind == FLOATS) widen(value, count);
    }

    if (!attribute->choices[0]) return NULL;
    for (word position = 0; attribute->choices[position]; position++)
        if (!strcmp(attribute->choices[position], value))
            return append_integer(node, index, position);
    return fail(node->api, attribute->if_not_a_choice);
}

/* ---- Choosing a node's kernel. ---- */

/* The position of the best machine that this CPU can run, in machines.py's list for a platform. */
static size_t best_instruction_set(void) {
#ifdef __x86_64__
    const unsigned v3_basic = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT |
                              bit_CMPXCHG16B | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE |
                              bit_OSXSAVE;
    const unsigned v3 = bit_AVX2 | bit_BMI | bit_BMI2;
    const unsigned v4 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    /* The registers that the operating system must save when it switches threads. */
    const unsigned ymm = 0x06, zmm = 0xe6;
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & v3_basic) != v3_basic) return 0;
    if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || !(c & bit_LZCNT)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    if ((b & v3) != v3 || (saved & ymm) != ymm) return 0;
    if ((b & v4) == v4 && (saved & zmm) == zmm) return c & bit_AVX512VNNI ? 4 : 3;
    const unsigned avx_vnni = 1 << 4; /* older compilers have no name for it */
    return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & avx_vnni ? 2 : 1;
#else
    return 0;
#endif
}

/* Strings are compiled into a kernel, unless they are choices. */
static int has_strings(const struct node *node, const struct op *op, const char **strings) {
    for (size_t index = 0; op->attributes[index]; index++) {
        const struct attribute *attribute = op->attributes[index];
        if (attribute->kind != STRING || attribute->choices[0]) continue;
        if (strcmp(string_at(node, index), *strings++)) return 0;
    }
    return 1;
}

/* An OrtCustomOp, which is a version and then functions, followed by what it describes. */
struct custom_op {
    uint32_t version;
    void *functions[25];
    const word *api;
    const char *name;
    const struct op *op;
    const struct signature *signature;
    size_t instruction_set;
};

static int is_constant(const struct node *node, size_t index) {
    int result = 0;
    const void *value;
    status *failure =
        CALL(node->api, KernelInfoGetConstantInput_tensor, node->info, index, &result, &value);
    if (failure) CALL(node->api, ReleaseStatus, failure, 0, 0, 0);
    return !failure && result;
}

static status *choose_kernel(struct node *node, const struct custom_op *self) {
    const struct signature *signature = self->signature;
    size_t inputs = length(signature->inputs), given;
    char present[inputs + 1];
    TRY(CALL(node->api, KernelInfo_GetInputCount, node->info, &given, 0, 0));
    for (size_t index = 0; index < inputs; index++) {
        size_t name_bytes = 0;
        if (index < given)
            TRY(CALL(node->api, KernelInfo_GetInputName, node->info, index, NULL, &name_bytes));
        present[index] = name_bytes > 1 ? '1' : '0';
        if (name_bytes > 1 && index < 63 && is_constant(node, index))
            node->state[STATE_CONSTANT_INPUTS] |= (word)1 << index;
    }
    present[inputs] = '\0';

    word *chosen = &node->state[STATE_COMPUTE];
    if (signature->provide_kernel) return signature->provide_kernel(node->state, present, chosen);
    for (const struct kernel **each = signature->kernels; *each; each++) {
        if (strcmp((*each)->present_inputs, present)) continue;
        if (!has_strings(node, self->op, (*each)->strings)) continue;
        *chosen = (*each)->by_instruction_set[self->instruction_set];
        return NULL;
    }
    return fail(node->api, signature->if_no_kernel);
}

static status *fill_state(struct node *node, const struct custom_op *self) {
    size_t count = length(self->op->attributes), outputs;
    node->state_words = STATE_ATTRIBUTES + 2 * (count + (size_t)self->op->is_variadic);
    node->state = calloc(node->state_words, sizeof(word));
    if (!node->state) return out_of_memory(node->api);
    node->state[STATE_API] = (word)node->api;
    node->state[STATE_REPORT] = (word)report;
    node->state[STATE_IF_ON_CUDA] = (word)self->op->if_on_cuda;
    for (size_t index = 0; index < count; index++)
        TRY(read_attribute(node, index, self->op->attributes[index]));
    if (self->op->is_variadic) {
        TRY(CALL(node->api, KernelInfo_GetOutputCount, node->info, &outputs, 0, 0));
        TRY(append_integer(node, count, (word)outputs));
    }
    return choose_kernel(node, self);
}

/* ---- The functions of an OrtCustomOp. ---- */

typedef const struct custom_op *described;

static status *create_state(described self, const word *api, const void *info, word **state) {
    struct node node = {api, info, NULL, 0};
    status *failure = fill_state(&node, self);
    if (failure) free(node.state);
    else *state = node.state;
    return failure;
}

static void destroy_state(word *state) {
    if (state) free((void *)(state[STATE_KEPT] & ~(word)1));
    free(state);
}

static status *infer_shapes(described self, void *context) {
    self->op->infer_shapes(self->api, context);
    return NULL;
}

static size_t first_output_reuses_first_input(int **inputs, int **outputs) {
    static int first = 0;
    *inputs = *outputs = &first;
    return 1;
}

static const char *name(described self) { return self->name; }
static const char *provider(described self) { return self->op->provider; }
static size_t input_count(described self) { return length(self->signature->inputs); }
static size_t output_count(described self) { return length(self->signature->outputs); }
static int one(void) { return 1; }
static int largest_int(void) { return INT32_MAX; }
static void do_nothing(void) {}

#define OPERAND_FIELD(function, list, field)                \
    static int function(described self, size_t index) {     \
        return (int)self->signature->list[index]->field;    \
    }
OPERAND_FIELD(input_type, inputs, type)
OPERAND_FIELD(input_characteristic, inputs, characteristic)
OPERAND_FIELD(input_memory, inputs, memory)
OPERAND_FIELD(output_type, outputs, type)
OPERAND_FIELD(output_characteristic, outputs, characteristic)

static void set_functions(struct custom_op *self) {
    void *functions[] = {
        NULL,                  /* CreateKernel */
        name,                  /* GetName */
        provider,              /* GetExecutionProviderType */
        input_type,            /* GetInputType */
        input_count,           /* GetInputTypeCount */
        output_type,           /* GetOutputType */
        output_count,          /* GetOutputTypeCount */
        NULL,                  /* KernelCompute */
        destroy_state,         /* KernelDestroy */
        input_characteristic,  /* GetInputCharacteristic */
        output_characteristic, /* GetOutputCharacteristic */
        input_memory,          /* GetInputMemoryType */
        one,                   /* GetVariadicInputMinArity */
        one,                   /* GetVariadicInputHomogeneity */
        one,                   /* GetVariadicOutputMinArity */
        one,                   /* GetVariadicOutputHomogeneity */
        create_state,          /* CreateKernelV2 */
        compute,               /* KernelComputeV2 */
        self->op->infer_shapes ? infer_shapes : NULL, /* InferOutputShapeFn */
        one,                                          /* GetStartVersion */
        largest_int,                                  /* GetEndVersion */
        self->op->in_place ? first_output_reuses_first_input : NULL, /* GetMayInplace */
        do_nothing,                                                  /* ReleaseMayInplace */
        NULL,                                                        /* GetAliasMap */
        NULL,                                                        /* ReleaseAliasMap */
    };
    _Static_assert(sizeof functions == sizeof self->functions, "a function is missing");
    self->version = API_VERSION;
    memcpy(self->functions, functions, sizeof functions);
}

/* ---- Registering. ---- */

/* onnxruntime never says when it is done with a domain, so each is made once and kept. */
static _Atomic(struct registration *) registrations;

struct registration {
    struct registration *earlier;
    const word *api;
    const struct domain *domain;
    void *handle;
    struct custom_op ops[];
};

static status *add_ops(struct registration *made) {
    struct custom_op *next = made->ops;
    size_t instruction_set = best_instruction_set();
    TRY(CALL(made->api, CreateCustomOpDomain, made->domain->name, &made->handle, 0, 0));
    for (const struct op **op = made->domain->ops; *op; op++)
        for (const char **op_name = (*op)->names; *op_name; op_name++)
            for (const struct signature **each = (*op)->signatures; *each; each++, next++) {
                *next = (struct custom_op){0, {0}, made->api, *op_name, *op, *each, instruction_set};
                set_functions(next);
                TRY(CALL(made->api, CustomOpDomain_Add, made->handle, next, 0, 0));
            }
    return NULL;
}

static status *domain_handle(const word *api, const struct domain *domain, void **handle) {
    struct registration *made = registrations;
    while (made && (made->api != api || made->domain != domain)) made = made->earlier;
    if (!made) {
        size_t count = 0;
        for (const struct op **op = domain->ops; *op; op++)
            count += length((*op)->names) * length((*op)->signatures);
        made = calloc(1, sizeof *made + count * sizeof *made->ops);
        if (!made) return out_of_memory(api);
        made->api = api;
        made->domain = domain;
        TRY(add_ops(made));
        /* Threads that race here each keep their own copy, which does no harm. */
        while (!atomic_compare_exchange_weak(&registrations, &made->earlier, made)) continue;
    }
    *handle = made->handle;
    return NULL;
}

/* `get_api` is the first field of an OrtApiBase. */
status *RegisterCustomOps(void *options, const word *(*const *get_api)(uint32_t version)) {
    const word *api = (*get_api)(API_VERSION);
    if (!api) return fail((*get_api)(1), "opwright's kernels need onnxruntime 1.20 or later");
    for (const struct domain **each = opwright_table; each && *each; each++) {
        void *handle = NULL;
        int is_marked = 0;
        TRY(CALL(api, HasSessionConfigEntry, options, (*each)->mark, &is_marked, 0));
        if (is_marked) return fail(api, (*each)->if_marked);
        TRY(domain_handle(api, *each, &handle));
        TRY(CALL(api, AddCustomOpDomain, options, handle, 0, 0));
        TRY(CALL(api, AddSessionConfigEntry, options, (*each)->mark, "1", 0));
    }
    return NULL;
}
