// One sequence of 20 tokens in two blocks. Keys are zero, so attention is the mean of the values that a query sees.
// The value of token t is t in the first KV head and 2t in the second.
#include <atb/atb_infer.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

extern "C" {
int aclInit(const char *);
int aclrtSetDevice(int);
int aclrtCreateStream(aclrtStream *);
int aclrtSynchronizeStream(aclrtStream);
int aclrtMalloc(void **, size_t, int);
int aclrtMemcpy(void *, size_t, const void *, size_t, int);
const char *aclGetRecentErrMsg();
}

#define EXPECT(condition) Expect(condition, __LINE__)

using Halves = std::vector<uint16_t>;
using Lengths = std::vector<int32_t>;
using Shape = std::vector<int64_t>;

constexpr int TOKENS = 20, D = 16;
static atb::Context *context;

static void Expect(bool holds, int line) {
    if (holds) return;
    const char *text = aclGetRecentErrMsg();
    std::fprintf(stderr, "atb.cpp:%d: %s\n", line, text ? text : "wrong result");
    std::exit(1);
}

// The fp16 bits of a small number that is not negative and needs no rounding.
static uint16_t Half(double value) {
    int exponent;
    const double fraction = std::frexp(value, &exponent);
    return value == 0 ? 0 : (exponent + 14) << 10 | (static_cast<int>(fraction * 2048) & 1023);
}

template <class T>
static atb::Tensor Upload(const std::vector<T> &values, Shape shape, aclFormat format = ACL_FORMAT_ND) {
    atb::Tensor tensor;
    tensor.desc.dtype = sizeof(T) == 2 ? ACL_FLOAT16 : ACL_INT32;
    tensor.desc.format = format;
    for (int64_t dim : shape) tensor.desc.shape.dims[tensor.desc.shape.dimNum++] = dim;
    tensor.dataSize = atb::Utils::GetTensorSize(tensor);
    EXPECT(aclrtMalloc(&tensor.deviceData, tensor.dataSize, 0) == 0);
    EXPECT(aclrtMemcpy(tensor.deviceData, tensor.dataSize, values.data(), values.size() * sizeof(T), 1) == 0);
    return tensor;
}

static Halves Download(const atb::Tensor &tensor) {
    Halves values(tensor.dataSize / 2);
    EXPECT(aclrtMemcpy(values.data(), tensor.dataSize, tensor.deviceData, tensor.dataSize, 2) == 0);
    return values;
}

// A mask in FRACTAL_NZ, 32 wide, whose row r sees the positions up to first + r.
static atb::Tensor Mask(int rows, int first) {
    Halves mask(rows * 32);
    for (int row = 0; row < rows; ++row)
        for (int column = first + row + 1; column < 32; ++column)
            mask[(column / 16 * rows + row) * 16 + column % 16] = 0xFC00;
    return Upload(mask, {1, 2, rows, 16}, ACL_FORMAT_FRACTAL_NZ);
}

template <class Param> static atb::Status Run(const Param &param, const atb::VariantPack &pack) {
    atb::Operation *operation;
    EXPECT(atb::CreateOperation(param, &operation) == 0);
    uint64_t size;
    void *workspace;
    atb::Status status = operation->Setup(pack, size, context);
    if (status == 0) {
        EXPECT(aclrtMalloc(&workspace, size + 1, 0) == 0);
        EXPECT(operation->Execute(pack, static_cast<uint8_t *>(workspace), size, context) == 0);
        EXPECT(operation->Execute(pack, static_cast<uint8_t *>(workspace), size, context) != 0);
        status = aclrtSynchronizeStream(context->GetExecuteStream());
    }
    atb::DestroyOperation(operation);
    return status;
}

// Attends with the sequence's last `rows` tokens, and checks the result if that succeeds.
template <class Param> static bool Attends(Param param, int rows, std::vector<atb::Tensor> inputs) {
    param.headNum = 4;
    param.kvHeadNum = 2;
    const Halves ones(rows * 4 * D, Half(1));
    atb::VariantPack pack{{Upload(ones, {rows, 4, D})}, {Upload(ones, {rows, 4, D})}};
    for (const atb::Tensor &input : inputs) pack.inTensors.push_back(input);
    if (Run(param, pack) != 0) return false;
    const Halves out = Download(pack.outTensors[0]);
    for (int at = 0; at < rows * 4 * D; ++at)
        EXPECT(out[at] == Half((TOKENS - rows + at / (4 * D)) / 2.0 * (1 + at / D % 4 / 2)));
    return true;
}

static atb::Tensor OnHost(Lengths &lengths) {
    atb::Tensor tensor = Upload(lengths, {static_cast<int64_t>(lengths.size())});
    tensor.hostData = lengths.data();
    return tensor;
}

int main() {
    aclrtStream stream;
    EXPECT(aclInit(nullptr) == 0 && aclrtSetDevice(0) == 0 && aclrtCreateStream(&stream) == 0);
    EXPECT(atb::CreateContext(&context) == 0 && context->SetExecuteStream(stream) == 0);

    Halves rows;
    Lengths slots;
    for (int token = 0; token < TOKENS; ++token) {
        for (int at = 0; at < 2 * D; ++at) rows.push_back(Half(token * (1 + at / D)));
        slots.push_back(token < 16 ? 32 + token : token - 16);
    }
    const atb::Tensor key = Upload(Halves(rows.size()), {TOKENS, 2, D}), value = Upload(rows, {TOKENS, 2, D});
    const atb::Tensor keys = Upload(Halves(), {3, 2, 16, 16}, ACL_FORMAT_FRACTAL_NZ);
    const atb::Tensor values = Upload(Halves(), {3, 2, 16, 16}, ACL_FORMAT_FRACTAL_NZ);
    const atb::VariantPack write{{key, value, keys, values, Upload(slots, {TOKENS})}, {keys, values}};
    EXPECT(Run(atb::infer::ReshapeAndCacheParam(), write) == 0);
    EXPECT(Download(values)[((2 * 2 + 1) * 16 + 5) * 16 + 3] == Half(10));

    Lengths all{TOKENS}, three{3}, two{2};
    const atb::Tensor table = Upload(Lengths{2, 0}, {1, 2}), length = Upload(all, {1});
    atb::infer::PagedAttentionParam paged;
    EXPECT(Attends(paged, 1, {keys, values, table, length}));
    EXPECT(!Attends(paged, 1, {keys, values, table, Upload(Lengths{33}, {1})}));

    paged.maskType = atb::infer::PagedAttentionParam::MASK_TYPE_SPEC;
    paged.calcType = atb::infer::PagedAttentionParam::CALC_TYPE_SPEC;
    EXPECT(Attends(paged, 3, {keys, values, table, length, Mask(16, TOKENS - 3), OnHost(three)}));
    EXPECT(!Attends(paged, 3, {keys, values, table, length, Mask(32, TOKENS - 3), OnHost(three)}));
    EXPECT(!Attends(paged, 3, {keys, values, table, length, Mask(16, TOKENS - 3), OnHost(two)}));
    EXPECT(!Attends(paged, 3, {keys, values, table, length, Mask(16, TOKENS - 3), Upload(three, {1})}));
    for (int batch : {2000, 2001}) {
        Lengths ones(batch, 1);
        const atb::Tensor rows = Upload(Halves(), {batch, 4, D}), tables = Upload(Lengths(batch), {batch, 1});
        const atb::Tensor mask = Mask((batch + 15) / 16 * 16, 0), out = Upload(Halves(), {batch, 4, D});
        paged.headNum = 4;
        paged.kvHeadNum = 2;
        const atb::VariantPack pack{{rows, keys, values, tables, Upload(ones, {batch}), mask, OnHost(ones)}, {out}};
        EXPECT((Run(paged, pack) == 0) == (batch == 2000));
    }

    atb::infer::SelfAttentionParam prefill;
    prefill.calcType = atb::infer::SelfAttentionParam::PA_ENCODER;
    prefill.maskType = atb::infer::SelfAttentionParam::MASK_TYPE_NORM;
    EXPECT(Attends(prefill, TOKENS, {key, value, Mask(32, 0), OnHost(all)}));
    EXPECT(!Attends(prefill, TOKENS, {key, value, Mask(32, 0), OnHost(three)}));
    return atb::DestroyContext(context);
}
