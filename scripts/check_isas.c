/* For check_isas.py: HARNESS LIBRARY ROUTINE ARGUMENT...
   An argument is a number, or *N for an array of N bytes. Arrays are read from standard input,
   and written to standard output after the call. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 10 };
typedef long Routine(long, long, long, long, long, long, long, long, long, long);

int main(int argc, char **argv) {
  long a[MOST] = {0};
  size_t sizes[MOST] = {0};
  Routine *routine = (Routine *)dlsym(dlopen(argv[1], RTLD_NOW), argv[2]);
  if (!routine || argc - 3 > MOST) return 1;
  for (int i = 0; i < argc - 3; i++) {
    char *word = argv[i + 3];
    if (*word == '*') {
      sizes[i] = atol(word + 1);
      a[i] = (long)malloc(sizes[i]);
      if (fread((void *)a[i], 1, sizes[i], stdin) != sizes[i]) return 1;
    } else {
      a[i] = atol(word);
    }
  }
  routine(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
  for (int i = 0; i < MOST; i++)
    if (sizes[i]) fwrite((void *)a[i], 1, sizes[i], stdout);
  return 0;
}
