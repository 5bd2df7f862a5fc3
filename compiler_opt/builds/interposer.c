// Preloaded into the processes of a build. A listed tool starts again behind the launcher, and a
// linker behind the recorder. Each takes its own variable out of the environment, so that this
// happens once. A gcc that is about to run leaves a note of its command. There are no headers, since
// a machine that only cross-compiles may have none.
char *getenv(const char *);
char *strstr(const char *, const char *);
char *strrchr(const char *, int);
long readlink(const char *, char *, unsigned long);
int execv(const char *, char *const *);
int open(const char *, int, ...), close(int), statx(int, const char *, int, unsigned, void *);
long pread(int, void *, unsigned long, long);
long write(int, const void *, unsigned long);
int mkstemp(char *), snprintf(char *, unsigned long, const char *, ...);
char *getcwd(char *, unsigned long);
unsigned long strlen(const char *);
long long atoll(const char *);
int memcmp(const void *, const void *, unsigned long);
int strncmp(const char *, const char *, unsigned long);
void *memmem(const void *, unsigned long, const void *, unsigned long);
void *dlsym(void *, const char *);
extern char **environ;
unsigned long getauxval(unsigned long);
__attribute__((weak)) const char *gnu_get_libc_version(void);

enum { LONGEST_PATH = 4096, AT_EXECFN = 31 };
enum { O_NONBLOCK = 04000, O_CLOEXEC = 02000000, AT_EMPTY_PATH = 0x1000, STATX_CTIME = 0x80 };
#define RTLD_NEXT ((void *)-1)

// `line` is the program's real path between two line breaks, and `name` its last part.
static int is_tool(const char *line, const char *name) {
  const char *tools = getenv("_COMPILER_OPT_TOOLS");
  if (!tools) return 0;
  return strstr(tools, line) || (tools[0] == '*' && strstr(name, "/clang"));
}

static int is_linker(const char *name) {
  const char *marks[] = {"/ld\n", "-ld\n", "/ld.", "-ld.", "/lld\n", "/lld-", "/mold\n", 0};
  if (!getenv("_COMPILER_OPT_RECORDS") || strstr(name, ".so")) return 0;
  for (const char **mark = marks; *mark; mark++)
    if (strstr(name, *mark)) return 1;
  return 0;
}

// Its directory and its words, each ended by a zero. `gcc_commands.py` reads them.
static void note_gcc(const char *name, int count, char **arguments) {
  const char *marks[] = {"gcc\n", "gcc-", "g++", "/cc\n", "-cc\n", "c++\n", 0}, **mark = marks;
  char *notes = getenv("_COMPILER_OPT_GCC"), path[LONGEST_PATH], directory[LONGEST_PATH];
  while (*mark && !strstr(name, *mark)) mark++;
  if (!notes || !*mark || strstr(name, "clang") || !getcwd(directory, sizeof directory)) return;
  snprintf(path, sizeof path, "%s/XXXXXX", notes);
  int file = mkstemp(path);
  if (file < 0) return;
  for (int at = -1; at < count; at++) {
    char *word = at < 0 ? directory : at ? arguments[at] : (char *)getauxval(AT_EXECFN);
    write(file, word, strlen(word) + 1);
  }
  close(file);
}

// Only glibc passes the arguments to a constructor.
__attribute__((constructor)) static void interpose(int count, char **arguments) {
  char *python = getenv("_COMPILER_OPT_PYTHON"), *program = 0;
  if (!gnu_get_libc_version || !python || count < 1) return;

  char line[LONGEST_PATH + 3];
  long length = readlink("/proc/self/exe", line + 1, LONGEST_PATH);
  if (length <= 0) return;
  line[0] = line[length + 1] = '\n';
  line[length + 2] = 0;
  const char *name = strrchr(line, '/');
  if (is_tool(line, name))
    program = getenv("_COMPILER_OPT_LAUNCHER");
  else if (is_linker(name))
    program = getenv("_COMPILER_OPT_RECORDER");
  else
    note_gcc(name, count, arguments);
  if (!program) return;

  char *words[count + 5];
  words[0] = python;
  words[1] = "-S";
  words[2] = "-c";
  words[3] = program;
  words[4] = (char *)getauxval(AT_EXECFN);  // With links kept, since clang++ is one to clang.
  for (int at = 1; at <= count; at++) words[at + 4] = arguments[at];
  execv(python, words);
}

// The rest keeps this library from the programs that the build has made, and from any that has
// AddressSanitizer's runtime, which refuses to start behind another library.
static int is_left_alone(const char *path) {
  char *started = getenv("_COMPILER_OPT_STARTED"), head[1 << 15];
  int file = started && path ? open(path, O_NONBLOCK | O_CLOEXEC) : -1;
  if (file < 0) return 0;
  long long status[32];  // A struct statx.
  int has_status = !statx(file, "", AT_EMPTY_PATH, STATX_CTIME, status);
  long length = has_status ? pread(file, head, sizeof head, 0) : 0;
  close(file);
  if (length < 4 || memcmp(head, "\177ELF", 4)) return 0;
  long long changed = status[12] * 1000000000 + (int)status[13];
  return changed >= atoll(started) || memmem(head, length, "libclang_rt.asan", 16) ||
         memmem(head, length, "libasan.so", 10);
}

static int count_of(char *const *words) {
  int count = 0;
  while (words && words[count]) count++;
  return count;
}

// Fills `kept` with the environment that a program is to get.
static char **environment_for(const char *path, char *const *given, char **kept) {
  char *own = getenv("_COMPILER_OPT_OWN_PRELOAD"), **end = kept;
  if (!own || !is_left_alone(path)) return (char **)given;
  for (; given && *given; given++) {
    if (strncmp(*given, "LD_PRELOAD=", 11) || !strstr(*given, "/interposer.so"))
      *end++ = *given;
    else if (*own)
      *end++ = own;
  }
  *end = 0;
  return kept;
}

typedef int Exec(const char *, char *const *, char *const *);
typedef int Spawn(void *, const char *, void *, void *, char *const *, char *const *);
static Exec *next_execve, *next_execvpe;
static Spawn *next_spawn, *next_spawnp;

// Before any fork, since dlsym takes locks.
__attribute__((constructor(101))) static void find_next(void) {
  next_execve = dlsym(RTLD_NEXT, "execve");
  next_execvpe = dlsym(RTLD_NEXT, "execvpe");
  next_spawn = dlsym(RTLD_NEXT, "posix_spawn");
  next_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
}

#define FORWARD(next, path, given, ...)        \
  char *kept[count_of(given) + 1];             \
  if (!next) find_next();                      \
  return next(__VA_ARGS__, environment_for(path, given, kept))

// A name without a slash is looked for on PATH, where a build seldom puts its own programs.
static const char *direct(const char *name) { return strrchr(name, '/') ? name : 0; }

int execve(const char *path, char *const *words, char *const *given) {
  FORWARD(next_execve, path, given, path, words);
}
int execvpe(const char *name, char *const *words, char *const *given) {
  FORWARD(next_execvpe, direct(name), given, name, words);
}
int execv(const char *path, char *const *words) { return execve(path, words, environ); }
int execvp(const char *name, char *const *words) { return execvpe(name, words, environ); }
int posix_spawn(void *id, const char *path, void *a, void *b, char *const *words, char *const *given) {
  FORWARD(next_spawn, path, given, id, path, a, b, words);
}
int posix_spawnp(void *id, const char *name, void *a, void *b, char *const *words, char *const *given) {
  FORWARD(next_spawnp, direct(name), given, id, name, a, b, words);
}
