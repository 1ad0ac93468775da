#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace torch_peer {

// A failed driver call. `name` is the vendor's name for the error, or one of the names below.
struct Error : std::runtime_error {
  Error(std::string error_name, const std::string& message)
      : std::runtime_error(message), name(std::move(error_name)) {}
  std::string name;
};

// torch_peer/_errors.py repeats the names that Python acts on.
inline constexpr char kMissingLibrary[] = "MISSING_LIBRARY";
inline constexpr char kMissingSymbol[] = "MISSING_SYMBOL";
inline constexpr char kUnsupported[] = "UNSUPPORTED";
inline constexpr char kForked[] = "FORKED";

}  // namespace torch_peer
