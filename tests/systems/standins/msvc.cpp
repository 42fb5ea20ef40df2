// Stands in for both cl.exe and link.exe, so that setuptools' own code for MSVC runs under wine.
// It prints its arguments. Its output is a copy of the file that STANDIN_LIBRARY names.
#include <windows.h>

#include <cstdio>
#include <cstdlib>
#include <string>

int main(int count, char** arguments) {
  std::printf("standin: %s\n", GetCommandLineA());
  if (const char* message = std::getenv("STANDIN_ERROR")) {
    std::puts(message);
    return 2;
  }
  for (int at = 1; at < count; ++at) {
    const std::string word = arguments[at];
    for (const std::string option : {"/Fo", "/OUT:"}) {
      if (word.rfind(option, 0) != 0) continue;
      if (!CopyFileA(std::getenv("STANDIN_LIBRARY"), word.c_str() + option.size(), FALSE)) return 1;
    }
  }
  return 0;
}
