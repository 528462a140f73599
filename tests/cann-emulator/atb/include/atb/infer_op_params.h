// The parameters of the three operations that 310P needs, with the vendor's names, order and defaults.
// An enum lists only the values that are emulated.
#pragma once

#include "atb/types.h"

namespace atb {
namespace infer {

enum InputLayout : int { TYPE_BSND = 0 };

struct ReshapeAndCacheParam {
    enum CompressType : int { COMPRESS_TYPE_UNDEFINED = 0 };
    enum KvCacheCfg : int { K_CACHE_V_CACHE = 0, K_CACHE_V_CACHE_NZ = 2 };

    CompressType compressType = COMPRESS_TYPE_UNDEFINED;
    KvCacheCfg kvCacheCfg = K_CACHE_V_CACHE;
    uint8_t rsv[16] = {};
};

struct PagedAttentionParam {
    enum MaskType : int { UNDEFINED = 0, MASK_TYPE_SPEC = 3 };
    enum QuantType : int { TYPE_QUANT_UNDEFINED = 0, TYPE_QUANT_UNQUANT = 0 };
    enum CompressType : int { COMPRESS_TYPE_UNDEFINED = 0 };
    enum CalcType : int { CALC_TYPE_UNDEFINED = 0, CALC_TYPE_SPEC = 1 };
    enum ScaleType : int { SCALE_TYPE_TOR = 0 };

    int32_t headNum = 0;
    float qkScale = 1;
    int32_t kvHeadNum = 0;
    MaskType maskType = UNDEFINED;
    bool batchRunStatusEnable = false;
    QuantType quantType = TYPE_QUANT_UNQUANT;
    aclDataType outDataType = ACL_DT_UNDEFINED;
    bool hasQuantOffset = false;
    CompressType compressType = COMPRESS_TYPE_UNDEFINED;
    CalcType calcType = CALC_TYPE_UNDEFINED;
    ScaleType scaleType = SCALE_TYPE_TOR;
    InputLayout inputLayout = TYPE_BSND;
    uint32_t mlaVHeadSize = 0;
    float qScale = 0;
    uint8_t rsv[64] = {};
};

struct SelfAttentionParam {
    enum QuantType : int { TYPE_QUANT_UNDEFINED = 0, TYPE_QUANT_UNQUANT = 0 };
    enum CalcType : int { UNDEFINED = 0, PA_ENCODER = 3 };
    enum KernelType : int { KERNELTYPE_DEFAULT = 0, KERNELTYPE_HIGH_PRECISION = 1 };
    enum ClampType : int { CLAMP_TYPE_UNDEFINED = 0 };
    enum MaskType : int { MASK_TYPE_UNDEFINED = 0, MASK_TYPE_NORM = 1 };
    enum KvCacheCfg : int { K_CACHE_V_CACHE = 0 };
    enum ScaleType : int { SCALE_TYPE_TOR = 0 };
    enum CacheType : int8_t { CACHE_TYPE_NORM = 0 };

    QuantType quantType = TYPE_QUANT_UNQUANT;
    aclDataType outDataType = ACL_DT_UNDEFINED;
    int32_t headNum = 0;
    int32_t kvHeadNum = 0;
    float qScale = 1;
    float qkScale = 1;
    bool batchRunStatusEnable = false;
    uint32_t isTriuMask = 0;
    CalcType calcType = UNDEFINED;
    KernelType kernelType = KERNELTYPE_DEFAULT;
    ClampType clampType = CLAMP_TYPE_UNDEFINED;
    float clampMin = 0;
    float clampMax = 0;
    MaskType maskType = MASK_TYPE_UNDEFINED;
    KvCacheCfg kvcacheCfg = K_CACHE_V_CACHE;
    ScaleType scaleType = SCALE_TYPE_TOR;
    InputLayout inputLayout = TYPE_BSND;
    uint32_t mlaVHeadSize = 0;
    CacheType cacheType = CACHE_TYPE_NORM;
    uint32_t windowSize = 0;
    uint8_t rsv[64] = {};
};

} // namespace infer
} // namespace atb
