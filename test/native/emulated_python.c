/* Stands in for an aarch64 Python by starting it under QEMU, so that its helpers start that way
 * too. tools/test-aarch64 links it statically, as the preloaded libraries are the guest's. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char** given) {
  char** words = calloc(count + 16, sizeof *words);
  int used = 0;
  words[used++] = QEMU;
  words[used++] = "-0"; /* what the guest takes for sys.executable */
  words[used++] = LAUNCHER;

  const char* for_the_guest[] = {"LD_PRELOAD", "LD_LIBRARY_PATH"};
  static char settings[2][8192];
  for (int n = 0; n < 2; ++n) {
    const char* value = getenv(for_the_guest[n]);
    if (!value) continue;
    snprintf(settings[n], sizeof settings[n], "%s=%s", for_the_guest[n], value);
    unsetenv(for_the_guest[n]);
    words[used++] = "-E";
    words[used++] = settings[n];
  }

  words[used++] = PYTHON;
  for (int n = 1; n < count; ++n) words[used++] = given[n];
  execv(QEMU, words);
  perror(QEMU);
  return 127;
}
