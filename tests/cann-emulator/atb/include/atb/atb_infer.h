// A stand-in for the part of ATB's C++ interface that 310P needs. Link with libcann_emulator.so in place of libatb.so.
#pragma once

#include "atb/infer_op_params.h"
#include "atb/types.h"

namespace atb {
namespace emulator {

// AtbParams and AtbPack in src/atb/mod.rs.
struct Params {
    enum Operation : int32_t { RESHAPE_AND_CACHE, PAGED_ATTENTION, SELF_ATTENTION } operation;
    int32_t heads, kvHeads;
    float scale;
    int32_t maskType, calcType, cacheConfig, triangularMask;
    bool plain;
};

struct Pack {
    explicit Pack(const VariantPack &pack)
        : inputs(pack.inTensors.data()), inputCount(pack.inTensors.size()),
          outputs(pack.outTensors.data()), outputCount(pack.outTensors.size()) {}

    const Tensor *inputs;
    uint64_t inputCount;
    const Tensor *outputs;
    uint64_t outputCount;
};

extern "C" {
Status cannEmulatorAtbCreateContext();
Status cannEmulatorAtbCreateOperation(const Params *params);
Status cannEmulatorAtbSetup(const Params *params, const Pack *pack, uint64_t *workspaceSize);
Status cannEmulatorAtbExecute(const Params *params, const Pack *pack, bool setUp, uint8_t *workspace,
                              uint64_t workspaceSize, aclrtStream stream);
}

inline Params Flatten(const infer::ReshapeAndCacheParam &p) {
    return {Params::RESHAPE_AND_CACHE, 0, 0, 0, 0, 0, p.kvCacheCfg, 0, !p.compressType};
}

inline Params Flatten(const infer::PagedAttentionParam &p) {
    const bool plain = !(p.batchRunStatusEnable || p.quantType || p.hasQuantOffset || p.compressType || p.scaleType ||
                         p.inputLayout || p.mlaVHeadSize);
    return {Params::PAGED_ATTENTION, p.headNum, p.kvHeadNum, p.qkScale, p.maskType, p.calcType, 0, 0, plain};
}

inline Params Flatten(const infer::SelfAttentionParam &p) {
    const bool plain = p.qScale == 1 && !(p.batchRunStatusEnable || p.quantType || p.clampType || p.scaleType ||
                                          p.inputLayout || p.mlaVHeadSize || p.cacheType || p.windowSize);
    return {Params::SELF_ATTENTION, p.headNum, p.kvHeadNum, p.qkScale, p.maskType, p.calcType, p.kvcacheCfg,
            static_cast<int32_t>(p.isTriuMask), plain};
}

} // namespace emulator

class Context {
public:
    Status SetExecuteStream(aclrtStream stream) {
        stream_ = stream;
        return stream ? NO_ERROR : ERROR_INVALID_STREAM;
    }
    aclrtStream GetExecuteStream() const { return stream_; }

private:
    aclrtStream stream_ = nullptr;
};

class Operation {
public:
    explicit Operation(const emulator::Params &params) : params_(params) {}

    Status Setup(const VariantPack &variantPack, uint64_t &workspaceSize, Context *context) {
        if (!context) return ERROR_INVALID_CONTEXT_ADDR;
        const emulator::Pack pack(variantPack);
        const Status status = emulator::cannEmulatorAtbSetup(&params_, &pack, &workspaceSize);
        setUp_ = status == NO_ERROR;
        return status;
    }

    Status Execute(const VariantPack &variantPack, uint8_t *workspace, uint64_t workspaceSize, Context *context) {
        if (!context) return ERROR_INVALID_CONTEXT_ADDR;
        const emulator::Pack pack(variantPack);
        const bool setUp = setUp_;
        setUp_ = false;
        return emulator::cannEmulatorAtbExecute(&params_, &pack, setUp, workspace, workspaceSize,
                                                context->GetExecuteStream());
    }

private:
    emulator::Params params_;
    bool setUp_ = false;
};

inline Status CreateContext(Context **context) {
    if (!context) return ERROR_INVALID_PARAM;
    const Status status = emulator::cannEmulatorAtbCreateContext();
    if (status == NO_ERROR) *context = new Context();
    return status;
}

inline Status DestroyContext(Context *context) {
    delete context;
    return NO_ERROR;
}

template <typename OpParam> Status CreateOperation(const OpParam &opParam, Operation **operation) {
    if (!operation) return ERROR_INVALID_PARAM;
    const emulator::Params params = emulator::Flatten(opParam);
    const Status status = emulator::cannEmulatorAtbCreateOperation(&params);
    if (status == NO_ERROR) *operation = new Operation(params);
    return status;
}

inline Status DestroyOperation(Operation *operation) {
    delete operation;
    return NO_ERROR;
}

} // namespace atb
