// ATB's status codes and tensors. Names and layouts are the vendor's; SVector is a plain vector.
#pragma once

#include <acl/acl.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace atb {

using Status = int32_t;

enum ErrorType : int {
    NO_ERROR = 0,
    ERROR_INVALID_PARAM = 1,
    ERROR_INTERNAL_ERROR = 3,
    ERROR_RT_FAIL = 4,
    ERROR_INVALID_IN_TENSOR_NUM = 5,
    ERROR_INVALID_CONTEXT_ADDR = 20,
    ERROR_INVALID_STREAM = 21,
    ERROR_INVALID_WORKSPACE_SIZE = 22,
    ERROR_INVALID_OPERATION_ADDR = 24,
    ERROR_OUT_OF_HOST_MEMORY = 27,
};

constexpr uint32_t MAX_DIM = 8;

// Offers only members that the real SVector has, so that code which compiles here compiles there.
template <class T> class SVector : private std::vector<T> {
    using Base = std::vector<T>;

public:
    SVector() = default;
    SVector(std::initializer_list<T> values) : Base(values) {}
    using Base::at;
    using Base::begin;
    using Base::clear;
    using Base::data;
    using Base::empty;
    using Base::end;
    using Base::push_back;
    using Base::reserve;
    using Base::size;
    using Base::operator[];
    void resize(std::size_t count) { Base::resize(count); }
};

struct Dims {
    int64_t dims[MAX_DIM];
    uint64_t dimNum = 0;
};

struct TensorDesc {
    aclDataType dtype = ACL_DT_UNDEFINED;
    aclFormat format = ACL_FORMAT_UNDEFINED;
    Dims shape;
};

struct Tensor {
    TensorDesc desc;
    void *deviceData = nullptr;
    void *hostData = nullptr;
    uint64_t dataSize = 0;
};
static_assert(sizeof(Tensor) == 104, "the emulator reads this layout");

struct VariantPack {
    SVector<Tensor> inTensors;
    SVector<Tensor> outTensors;
};

class Utils {
public:
    static uint64_t GetTensorNumel(const TensorDesc &desc) {
        uint64_t count = desc.shape.dimNum > 0;
        for (uint64_t axis = 0; axis < desc.shape.dimNum; ++axis) count *= desc.shape.dims[axis];
        return count;
    }
    static uint64_t GetTensorSize(const TensorDesc &desc) {
        switch (desc.dtype) {
        case ACL_INT8: case ACL_UINT8: return GetTensorNumel(desc);
        case ACL_FLOAT16: case ACL_BF16: return GetTensorNumel(desc) * 2;
        case ACL_FLOAT: case ACL_INT32: return GetTensorNumel(desc) * 4;
        case ACL_INT64: return GetTensorNumel(desc) * 8;
        default: return 0;
        }
    }
    static uint64_t GetTensorNumel(const Tensor &tensor) { return GetTensorNumel(tensor.desc); }
    static uint64_t GetTensorSize(const Tensor &tensor) { return GetTensorSize(tensor.desc); }
};

} // namespace atb
