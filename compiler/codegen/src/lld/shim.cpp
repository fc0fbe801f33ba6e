// lld's ELF driver behind a C interface. Calls must not overlap.
//
// lld expects to own its process. build/lld.rs redirects the calls that would disturb ours to the two stubs here.

#include "lld/Common/Driver.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FileOutputBuffer.h"

LLD_HAS_DRIVER(elf)

namespace {

std::string output;

struct Memory : llvm::FileOutputBuffer {
    mutable std::vector<uint8_t> bytes;

    Memory(llvm::StringRef path, size_t size) : FileOutputBuffer(path), bytes(size) {}
    uint8_t *getBufferStart() const override { return bytes.data(); }
    uint8_t *getBufferEnd() const override { return bytes.data() + bytes.size(); }
    size_t getBufferSize() const override { return bytes.size(); }
    llvm::Error commit() override {
        output.assign(bytes.begin(), bytes.end());
        return llvm::Error::success();
    }
};

} // namespace

extern "C" void tilewright_lld_nothing() {}

llvm::Expected<std::unique_ptr<llvm::FileOutputBuffer>> create(llvm::StringRef, size_t, unsigned)
    asm("tilewright_lld_create");

llvm::Expected<std::unique_ptr<llvm::FileOutputBuffer>> create(llvm::StringRef path, size_t size, unsigned) {
    return std::make_unique<Memory>(path, size);
}

// `bytes` is the linked file, or else lld's messages. It is valid until the next call.
struct Outcome {
    bool linked;
    bool can_run_again;
    const char *bytes;
    size_t len;
};

extern "C" Outcome tilewright_lld(const char *const *arguments, size_t count) {
    std::string messages;
    llvm::raw_string_ostream stream(messages);
    // Without this, a fatal error ends the process.
    llvm::CrashRecoveryContext::Enable();
    lld::Result result = lld::lldMain({arguments, count}, stream, stream, {{lld::Gnu, &lld::elf::link}});
    llvm::CrashRecoveryContext::Disable();
    if (result.retCode != 0) {
        output = messages;
    }
    return {result.retCode == 0, result.canRunAgain, output.data(), output.size()};
}
