// same_abi<Ours, Theirs>: whether a call through our function type is a valid call of theirs.
#pragma once

#include <cstddef>
#include <type_traits>

// Zero for void and for opaque handles, which match anything.
template <class T, class = void>
constexpr std::size_t size_of = 0;
template <class T>
constexpr std::size_t size_of<T, std::enable_if_t<!std::is_void_v<T>, decltype(void(sizeof(T)))>> =
    sizeof(T);

// Marks a pointer to a structure of which we declare only the start.
template <class Ours>
constexpr bool is_prefix = false;

template <class Ours, class Theirs>
constexpr bool same_value() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    constexpr auto ours = size_of<std::remove_pointer_t<Ours>>;
    constexpr auto theirs = size_of<std::remove_pointer_t<Theirs>>;
    return ours == 0 || theirs == 0 || ours == theirs || is_prefix<Ours>;
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <class Ours, class Theirs>
constexpr bool same_abi = false;

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool same_abi<Result(Ours...), TheirResult(Theirs...)> = [] {
  if constexpr (sizeof...(Ours) == sizeof...(Theirs)) {
    return same_value<Result, TheirResult>() && (same_value<Ours, Theirs>() && ...);
  } else {
    return false;
  }
}();
