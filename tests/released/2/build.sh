# Usage: sh build.sh OUTPUT FLAGS...
output=$1; shift
for name in a/util b/util main; do
  $LAUNCHER clang-22 --target=x86_64-linux-gnu -Oz -ffunction-sections -fno-exceptions "$@" -c src/$name.cc -o "${name%/*}.o" || exit 1
done
$LAUNCHER ld.lld-22 -e main a.o b.o main.o -o "$output"
