// What `tilehound run` and the library that it preloads agree on.
#pragma once

#include <string_view>

namespace tilehound::dropin {

constexpr const char* kLibraryName = "libtilehound_dropin.so";

// Settings travel in the environment, beside TILEHOUND_DB, so that they reach the program's workers too.
constexpr const char* kRecordVariable = "TILEHOUND_RECORD";
constexpr const char* kModeVariable = "TILEHOUND_MODE";

constexpr std::string_view kRecordHeader = "m,n,k,batch,dtype,out_dtype,layout,epilogue,calls\n";

}  // namespace tilehound::dropin
