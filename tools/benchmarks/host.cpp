// Runs models on onnxruntime with no Python in the process. See host.py, which drives it.
//
//   host LIBONNXRUNTIME KERNELS SESSIONS RUNS THREADS JOB...
//
// KERNELS is a library, or "-" for none. A JOB is a folder with model.onnx and inputs. It gains
// outputs or error, and seconds. A file of tensors holds, for each, a line
// "NAME TYPE RANK SIZES... BYTES" and then those bytes.
//
// onnxruntime's wheels have no headers, so this calls the C API by position in its table.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

enum Slot {
    GetErrorMessage = 2, CreateEnv = 3, CreateSession = 7, Run = 9, CreateSessionOptions = 10,
    SetIntraOpNumThreads = 24, SessionGetOutputCount = 31, SessionGetOutputName = 37,
    CreateTensorAsOrtValue = 48, GetTensorMutableData = 51, GetTensorElementType = 60,
    GetDimensionsCount = 61, GetDimensions = 62, GetTensorTypeAndShape = 65, AllocatorFree = 76,
    GetAllocatorWithDefaultOptions = 78, ReleaseEnv = 92, ReleaseStatus = 93, ReleaseSession = 95,
    ReleaseValue = 96, ReleaseTensorTypeAndShapeInfo = 99, ReleaseSessionOptions = 100,
    RegisterCustomOpsLibrary_V2 = 228,
};
constexpr int API_VERSION = 18, FATAL_ONLY = 4;
// By ONNX's number for the type.
constexpr size_t ELEMENT_BYTES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};

using Handle = std::shared_ptr<void>;
using Clock = std::chrono::steady_clock;
void **api, *allocator;

template <class... Arguments> void *raw(Slot slot, Arguments... arguments) {
    return reinterpret_cast<void *(*)(Arguments...)>(api[slot])(arguments...);
}

template <class... Arguments> void call(Slot slot, Arguments... arguments) {
    if (void *status = raw(slot, arguments...)) {
        std::string message = static_cast<char *>(raw(GetErrorMessage, status));
        raw(ReleaseStatus, status);
        throw std::runtime_error(message);
    }
}

template <class Result, class... Arguments> Result fetch(Slot slot, Arguments... arguments) {
    Result result{};
    call(slot, arguments..., &result);
    return result;
}

Handle owned(Slot release, void *object) {
    return Handle(object, [release](void *each) { raw(release, each); });
}

struct Tensors {
    std::vector<std::string> names;
    std::vector<Handle> values;

    std::vector<const char *> name_pointers() const {
        std::vector<const char *> pointers;
        for (auto &name : names) pointers.push_back(name.c_str());
        return pointers;
    }
};

Tensors read_tensors(const std::string &path) {
    Tensors tensors;
    std::ifstream file(path, std::ios::binary);
    std::string name;
    int type;
    size_t rank, bytes;
    while (file >> name >> type >> rank) {
        std::vector<int64_t> shape(rank);
        for (auto &size : shape) file >> size;
        (file >> bytes).ignore();
        void *value = fetch<void *>(CreateTensorAsOrtValue, allocator, shape.data(), rank, type);
        file.read(fetch<char *>(GetTensorMutableData, value), bytes);
        tensors.names.push_back(name);
        tensors.values.push_back(owned(ReleaseValue, value));
    }
    return tensors;
}

void write_tensors(const std::string &path, const Tensors &tensors) {
    std::ofstream file(path, std::ios::binary);
    for (size_t index = 0; index < tensors.names.size(); index++) {
        void *value = tensors.values[index].get();
        auto info = owned(ReleaseTensorTypeAndShapeInfo, fetch<void *>(GetTensorTypeAndShape, value));
        int type = fetch<int>(GetTensorElementType, info.get());
        std::vector<int64_t> shape(fetch<size_t>(GetDimensionsCount, info.get()));
        call(GetDimensions, info.get(), shape.data(), shape.size());
        size_t bytes = ELEMENT_BYTES[type];
        file << tensors.names[index] << ' ' << type << ' ' << shape.size();
        for (auto size : shape) file << ' ' << size, bytes *= size;
        (file << ' ' << bytes << '\n').write(fetch<char *>(GetTensorMutableData, value), bytes);
    }
}

Handle open_session(void *env, const std::string &model, const std::string &kernels, int threads) {
    auto options = owned(ReleaseSessionOptions, fetch<void *>(CreateSessionOptions));
    call(SetIntraOpNumThreads, options.get(), threads);
    if (kernels != "-") call(RegisterCustomOpsLibrary_V2, options.get(), kernels.c_str());
    return owned(ReleaseSession, fetch<void *>(CreateSession, env, model.c_str(), options.get()));
}

Tensors run(void *session, const Tensors &inputs) {
    Tensors outputs;
    std::vector<void *> given, results(fetch<size_t>(SessionGetOutputCount, session));
    for (auto &value : inputs.values) given.push_back(value.get());
    for (size_t index = 0; index < results.size(); index++) {
        char *name = fetch<char *>(SessionGetOutputName, session, index, allocator);
        outputs.names.push_back(name);
        call(AllocatorFree, allocator, name);
    }
    call(Run, session, nullptr, inputs.name_pointers().data(), given.data(), given.size(),
         outputs.name_pointers().data(), results.size(), results.data());
    for (void *result : results) outputs.values.push_back(owned(ReleaseValue, result));
    return outputs;
}

double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

void run_job(void *env, const std::string &job, const std::string &kernels, int runs, int threads) {
    auto start = Clock::now();
    auto session = open_session(env, job + "/model.onnx", kernels, threads);
    double opening = seconds_since(start);
    Tensors inputs = read_tensors(job + "/inputs"), outputs;
    std::vector<double> times;
    for (int count = 0; count < runs; count++) {
        start = Clock::now();
        outputs = run(session.get(), inputs);
        times.push_back(seconds_since(start));
    }
    std::sort(times.begin(), times.end());
    write_tensors(job + "/outputs", outputs);
    std::ofstream(job + "/seconds") << opening << ' ' << times[times.size() / 2];
}

int main(int count, char **arguments) {
    void *library = count > 6 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
    if (!library) {
        std::cerr << (count > 6 ? dlerror() : "too few arguments; see host.cpp") << '\n';
        return 2;
    }
    using GetApi = void **(*)(uint32_t);
    api = (*reinterpret_cast<GetApi *(*)()>(dlsym(library, "OrtGetApiBase"))())(API_VERSION);
    auto env = owned(ReleaseEnv, fetch<void *>(CreateEnv, FATAL_ONLY, "host"));
    allocator = fetch<void *>(GetAllocatorWithDefaultOptions);
    for (int session = 0; session < std::stoi(arguments[3]); session++)
        for (int index = 6; index < count; index++) {
            std::string job = arguments[index];
            try {
                run_job(env.get(), job, arguments[2], std::stoi(arguments[4]), std::stoi(arguments[5]));
            } catch (const std::runtime_error &error) {
                std::ofstream(job + "/error") << error.what();
            }
        }
}
