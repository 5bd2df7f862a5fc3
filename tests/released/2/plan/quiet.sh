# Runs a compiler or a link, less the line that LLVM prints for each rule whose function is gone.
[ -z "$_COMPILER_OPT_WITNESS" ] || : >"$_COMPILER_OPT_WITNESS"  # shrink needs a build with no plan.
case "$*" in
  *-force-remove-attribute=compiler-opt-*) ;;
  *) exec "$@" ;;
esac
case "$*" in
  *--mllvm=* | *color-diagnostics* | *diagnostics-color*) ;;
  *) [ -t 2 ] && [ "${TERM:-dumb}" != dumb ] && [ -z "$NO_COLOR" ] && set -- "$@" -fcolor-diagnostics ;;
esac
{ printed=$("$@" 2>&1 >&9 9>&-); } 9>&1
status=$?
[ -z "$printed" ] || printf '%s\n' "$printed" | LC_ALL=C sed -E '/^(Function in CSV file at line |[0-9])* does not exist[.]$/d' >&2
exit $status
