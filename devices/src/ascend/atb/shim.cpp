// A C interface to the four ATB operations that attention on the 310P needs. ATB has only a C++ interface, so this
// file ships inside Jumar's binary and is compiled on the host, against the installed ATB.
//
// Every function returns ATB's status, or -1 for an exception.

#include <atb/atb_infer.h>

#include <cstddef>
#include <cstdint>

// As `RawTensor` in mod.rs.
struct JumarTensor {
    int32_t dtype;
    int32_t format;
    uint64_t rank;
    int64_t dims[5];
    void *device;
    void *host;
    uint64_t bytes;
};
static_assert(sizeof(JumarTensor) == 80, "Rust passes 80 bytes");

// As `Kind` in mod.rs.
enum JumarKind : int32_t { WRITE = 0, DECODE = 1, MIXED = 2, UNCACHED = 3 };

struct JumarOperation {
    atb::Operation *operation = nullptr;
    atb::VariantPack pack;
};

namespace {

template <typename Call> int32_t Guarded(Call call) noexcept {
    try {
        return call();
    } catch (...) {
        return -1;
    }
}

template <typename Param> Param Heads(int32_t heads, int32_t kvHeads, float scale) {
    Param param;
    param.headNum = heads;
    param.kvHeadNum = kvHeads;
    param.qkScale = scale;
    return param;
}

atb::Status Create(JumarKind kind, int32_t heads, int32_t kvHeads, float scale, atb::Operation **operation) {
    using atb::infer::PagedAttentionParam;
    using atb::infer::SelfAttentionParam;
    if (kind == WRITE) {
        return atb::CreateOperation(atb::infer::ReshapeAndCacheParam(), operation);
    }
    if (kind == UNCACHED) {
        auto param = Heads<SelfAttentionParam>(heads, kvHeads, scale);
        param.calcType = SelfAttentionParam::PA_ENCODER;
        param.maskType = SelfAttentionParam::MASK_TYPE_NORM;
        return atb::CreateOperation(param, operation);
    }
    auto param = Heads<PagedAttentionParam>(heads, kvHeads, scale);
    if (kind == MIXED) {
        param.calcType = PagedAttentionParam::CALC_TYPE_SPEC;
        param.maskType = PagedAttentionParam::MASK_TYPE_SPEC;
    }
    return atb::CreateOperation(param, operation);
}

void Fill(atb::SVector<atb::Tensor> &tensors, const JumarTensor *sources, size_t count) {
    tensors.clear();
    for (const JumarTensor *source = sources; source != sources + count; ++source) {
        atb::Tensor tensor;
        tensor.desc.dtype = static_cast<aclDataType>(source->dtype);
        tensor.desc.format = static_cast<aclFormat>(source->format);
        tensor.desc.shape.dimNum = source->rank;
        for (uint64_t axis = 0; axis < source->rank; ++axis) {
            tensor.desc.shape.dims[axis] = source->dims[axis];
        }
        tensor.deviceData = source->device;
        tensor.hostData = source->host;
        tensor.dataSize = source->bytes;
        tensors.push_back(tensor);
    }
}

} // namespace

extern "C" {

int32_t jumar_create_context(atb::Context **context) {
    return Guarded([&] { return atb::CreateContext(context); });
}

int32_t jumar_destroy_context(atb::Context *context) {
    return Guarded([&] { return atb::DestroyContext(context); });
}

int32_t jumar_create(JumarKind kind, int32_t heads, int32_t kvHeads, float scale, JumarOperation **created) {
    return Guarded([&] {
        auto *operation = new JumarOperation();
        atb::Status status = Create(kind, heads, kvHeads, scale, &operation->operation);
        if (status == 0) {
            *created = operation;
        } else {
            delete operation;
        }
        return status;
    });
}

int32_t jumar_destroy(JumarOperation *operation) {
    return Guarded([&] {
        atb::Status status = atb::DestroyOperation(operation->operation);
        delete operation;
        return status;
    });
}

int32_t jumar_setup(JumarOperation *operation, atb::Context *context, void *stream, const JumarTensor *inputs,
                    size_t inputCount, const JumarTensor *outputs, size_t outputCount, uint64_t *workspaceSize) {
    return Guarded([&] {
        Fill(operation->pack.inTensors, inputs, inputCount);
        Fill(operation->pack.outTensors, outputs, outputCount);
        atb::Status status = context->SetExecuteStream(stream);
        return status != 0 ? status : operation->operation->Setup(operation->pack, *workspaceSize, context);
    });
}

int32_t jumar_execute(JumarOperation *operation, atb::Context *context, uint8_t *workspace, uint64_t workspaceSize) {
    return Guarded([&] { return operation->operation->Execute(operation->pack, workspace, workspaceSize, context); });
}

} // extern "C"
