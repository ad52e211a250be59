// Finds the third-party libraries that link to PyTorch. Their code reads addresses without the
// dispatcher, so the pager must know when one is running, and which tensors it is given.
#pragma once

#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/thread_annotations.h"
#include "torch/code_location.h"
#include "torch/library_calls.h"

namespace spillway::adapter {

/// Any thread may call it.
class Extensions {
 public:
  /// pybind11's conversion of an argument to a tensor, which libtorch_python.so defines.
  static constexpr const char* kTensorCaster =
      "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb";

  /// Each extension will call `caster_hook` in place of kTensorCaster.
  explicit Extensions(void* caster_hook) : caster_hook_(caster_hook) {}

  /// Returns whether an extension has been loaded since the last call.
  bool update() {
    unsigned long long load_count = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* count) {
          *static_cast<unsigned long long*>(count) = library->dlpi_adds;
          return 1;
        },
        &load_count);
    if (load_count == load_count_) return false;
    const ScopedLock lock(mutex_);
    const size_t previous_count = code_ranges_.size();
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* self) {
          static_cast<Extensions*>(self)->inspect_library(*library);
          return 0;
        },
        this);
    load_count_ = load_count;
    return code_ranges_.size() != previous_count;
  }

  [[nodiscard]] bool is_any_loaded() const { return is_any_loaded_; }
  /// Whether one unpacks Python's tensors by itself, so that the hook does not see them.
  [[nodiscard]] bool is_any_opaque() const { return is_any_opaque_; }

  /// Whether an extension's function is on this thread's native stack.
  bool is_any_running() {
    if (!is_any_loaded_) return false;
    struct Search {
      const std::vector<CodeRange>& ranges;
      bool is_found = false;
    };
    const ScopedLock lock(mutex_);
    Search search{code_ranges_};
    _Unwind_Backtrace(
        [](_Unwind_Context* frame, void* state) {
          auto& [ranges, is_found] = *static_cast<Search*>(state);
          is_found = std::ranges::any_of(ranges, [at = _Unwind_GetIP(frame)](CodeRange range) {
            return range.begin <= at && at < range.end;
          });
          return is_found ? _URC_END_OF_STACK : _URC_NO_REASON;
        },
        &search);
    return search.is_found;
  }

 private:
  struct CodeRange {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool operator==(const CodeRange&) const = default;
  };

  /// A loaded library's dynamic section.
  struct DynamicSection {
    std::uintptr_t base;
    const Elf64_Dyn* entries;

    [[nodiscard]] std::uintptr_t get_value(Elf64_Sxword tag) const {
      const Elf64_Dyn* entry = entries;
      while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
      return entry->d_un.d_val;
    }
    /// glibc relocates these entries, except in a read-only section such as the vDSO's.
    template <typename Element>
    [[nodiscard]] const Element* get_table(Elf64_Sxword tag) const {
      const std::uintptr_t address = get_value(tag);
      return reinterpret_cast<const Element*>(address < base ? base + address : address);
    }
    [[nodiscard]] bool needs_pytorch() const {
      for (const Elf64_Dyn* entry = entries; entry->d_tag != DT_NULL; ++entry) {
        if (entry->d_tag != DT_NEEDED) continue;
        const std::string_view name = get_table<char>(DT_STRTAB) + entry->d_un.d_val;
        if (name.starts_with("libc10") || name.starts_with("libtorch")) return true;
      }
      return false;
    }
  };

  /// PyTorch's own libraries are in its `lib` directory, but for the stub module beside that.
  [[nodiscard]] bool is_trusted(std::string_view path) const {
    const std::string_view name = path.substr(path.rfind('/') + 1);
    const std::string_view directory = path.substr(0, path.size() - name.size());
    return path == adapter_path_ || directory.ends_with("/torch/lib/") ||
           (directory.ends_with("/torch/") && name.starts_with("_C."));
  }

  void inspect_library(const dl_phdr_info& library) {
    assume_held(mutex_);
    const std::span headers(library.dlpi_phdr, library.dlpi_phnum);
    const auto dynamic = std::ranges::find(headers, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
    if (dynamic == headers.end()) return;
    const DynamicSection section{library.dlpi_addr, reinterpret_cast<const Elf64_Dyn*>(
                                                        library.dlpi_addr + dynamic->p_vaddr)};
    if (!section.needs_pytorch() || is_trusted(library.dlpi_name)) return;

    for (const Elf64_Phdr& header : headers) {
      if (header.p_type != PT_LOAD || (header.p_flags & PF_X) == 0) continue;
      const std::uintptr_t begin = library.dlpi_addr + header.p_vaddr;
      const CodeRange range{begin, begin + header.p_memsz};
      if (std::ranges::find(code_ranges_, range) != code_ranges_.end()) return;
      code_ranges_.push_back(range);
    }
    is_any_loaded_ = true;
    for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
      for (const Elf64_Rela& relocation : std::span(section.get_table<Elf64_Rela>(table),
                                                    section.get_value(size) / sizeof(Elf64_Rela))) {
        inspect_import(section, relocation);
      }
    }
  }

  void inspect_import(const DynamicSection& section, const Elf64_Rela& relocation) {
    const Elf64_Sym& symbol =
        section.get_table<Elf64_Sym>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
    const std::string_view name = section.get_table<char>(DT_STRTAB) + symbol.st_name;
    if (name == "THPVariableClass") is_any_opaque_ = true;
    if (name != kTensorCaster) return;
    const std::uintptr_t slot = section.base + relocation.r_offset;
    const auto page_size = static_cast<std::uintptr_t>(getpagesize());
    if (mprotect(reinterpret_cast<void*>(slot - (slot % page_size)), page_size,
                 PROT_READ | PROT_WRITE) == 0) {
      *reinterpret_cast<void**>(slot) = caster_hook_;
    } else {
      is_any_opaque_ = true;
    }
  }

  void* const caster_hook_;
  /// Resolved beforehand, since dladdr within dl_iterate_phdr can deadlock with a dlopen.
  const std::string_view adapter_path_ = CodeLocation(caster_hook_).library;
  std::atomic<unsigned long long> load_count_ = 0;
  std::atomic<bool> is_any_loaded_ = false;
  std::atomic<bool> is_any_opaque_ = false;
  Mutex mutex_;
  std::vector<CodeRange> code_ranges_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway::adapter
