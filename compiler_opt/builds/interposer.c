// Preloaded into every process of a build. A listed tool starts again behind the launcher, and a
// linker behind the recorder. Each takes its own variable out of the environment, so that this
// happens once. There are no headers, since a machine that only cross-compiles may have none.
char *getenv(const char *);
char *strstr(const char *, const char *);
char *strrchr(const char *, int);
long readlink(const char *, char *, unsigned long);
int execv(const char *, char **);
unsigned long getauxval(unsigned long);
__attribute__((weak)) const char *gnu_get_libc_version(void);

enum { LONGEST_PATH = 4096, AT_EXECFN = 31 };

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
