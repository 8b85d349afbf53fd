#include "referee/protocol.hpp"

#include <cstring>
#include <type_traits>

namespace tilehound::referee {
namespace {

// Each struct's fields, listed once for both directions. T may be const.
template <class Archive, class T>
void transfer_fields(Archive& archive, T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, Request>) {
    archive(value.task, value.gpu, value.problem, value.objective, value.kernels);
  } else if constexpr (std::is_same_v<Plain, Reply>) {
    archive(value.status, value.cause, value.error, value.versions, value.verdicts, value.comparison);
  } else if constexpr (std::is_same_v<Plain, jit::Cubin>) {
    archive(value.image, value.hash, value.config);
  } else if constexpr (std::is_same_v<Plain, Versions>) {
    archive(value.driver, value.compiler, value.vendor);
  } else if constexpr (std::is_same_v<Plain, Verdict>) {
    archive(value.outcome, value.us, value.reason);
  } else if constexpr (std::is_same_v<Plain, Comparison>) {
    archive(value.us, value.noise, value.baselines);
  } else {
    static_assert(std::is_same_v<Plain, Baseline>);
    archive(value.name, value.us, value.recipe);
  }
}

// Plain values travel as their bytes. A string or a vector is its size, and then its elements.
struct MessageWriter {
  std::string message;

  template <class... Fields>
  void operator()(const Fields&... fields) {
    (write(fields), ...);
  }

  template <class T>
  void write(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      message.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      write(value.size());
      message += value;
    } else if constexpr (requires { value.size(); }) {
      write(value.size());
      for (const auto& element : value) write(element);
    } else {
      transfer_fields(*this, value);
    }
  }
};

struct MessageReader {
  std::string_view rest;

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }

  template <class T>
  void read(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(read_size());
    } else if constexpr (requires { value.size(); }) {
      for (size_t left = read_size(); left > 0; --left) read(value.emplace_back());
    } else {
      transfer_fields(*this, value);
    }
  }

  size_t read_size() {
    size_t size = 0;
    read(size);
    return size;
  }

  std::string_view take(size_t bytes) {
    if (bytes > rest.size()) fail(Cause::kInternal, "a message of the referee's worker ends early");
    const std::string_view taken = rest.substr(0, bytes);
    rest.remove_prefix(bytes);
    return taken;
  }
};

template <class Message>
std::string encode_message(const Message& message) {
  MessageWriter writer;
  writer(message);
  return std::move(writer.message);
}

template <class Message>
Message decode_message(std::string_view bytes) {
  Message message;
  MessageReader reader{bytes};
  reader(message);
  if (!reader.rest.empty()) fail(Cause::kInternal, "a message of the referee's worker is too long");
  return message;
}

}  // namespace

std::string encode(const Request& request) { return encode_message(request); }
std::string encode(const Reply& reply) { return encode_message(reply); }
Request decode_request(std::string_view message) { return decode_message<Request>(message); }
Reply decode_reply(std::string_view message) { return decode_message<Reply>(message); }

}  // namespace tilehound::referee
