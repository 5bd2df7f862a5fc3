# A sensor node for Cortex-M4. firmware.py fetches the libraries and gives their directories.
cmake_minimum_required(VERSION 3.20)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER_TARGET thumbv7em-none-eabi)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(firmware C)

set(machine -mcpu=cortex-m4 -mthumb -mfloat-abi=soft)
add_compile_options(${machine})
if(NEWLIB)
  set(LIBC_HEADERS /usr/include/newlib/nano /usr/include/newlib)
  set(LIBC "")
  set(LIBGCC "")
  set(libraries --specs=nano.specs -nostartfiles -Wl,--no-enum-size-warning,-z,noexecstack)
else()
  set(libraries -nostdlib)
endif()
if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  # The sizes of the frames go to a section that is not flashed.
  add_compile_options(-nostdlibinc -fstack-size-section)
  if(NEWLIB)
    set(CMAKE_C_LINK_EXECUTABLE "arm-none-eabi-gcc <LINK_FLAGS> <OBJECTS> -o <TARGET> <LINK_LIBRARIES>")
  else()
    list(APPEND libraries -fstack-size-section)
  endif()
endif()
include_directories(. ${MBEDTLS}/include ${LWIP}/src/include ${LZ4}/lib)
include_directories(SYSTEM ${LIBC_HEADERS})
add_compile_definitions(MBEDTLS_CONFIG_FILE=<mbedtls_config.h> LZ4_MEMORY_USAGE=12)

function(library name directory)
  list(TRANSFORM ARGN REPLACE ".+" "${directory}/\\0.c")
  add_library(${name} STATIC ${ARGN})
endfunction()

library(mbedtls ${MBEDTLS}/library aes asn1parse asn1write bignum cipher cipher_wrap constant_time
        ecdsa ecp ecp_curves gcm hkdf hmac_drbg md memory_buffer_alloc platform platform_util sha256)
library(lwip ${LWIP}/src/core def inet_chksum init ip mem memp netif pbuf tcp tcp_in tcp_out
        timeouts udp ipv4/icmp ipv4/ip4 ipv4/ip4_addr ipv4/ip4_frag)
library(lz4 ${LZ4}/lib lz4)

add_executable(firmware board.c crypto.c main.c network.c)
target_link_libraries(firmware mbedtls lwip lz4 ${LIBC} ${LIBGCC})
target_link_options(firmware PRIVATE ${machine} ${libraries} "-T${CMAKE_SOURCE_DIR}/firmware.ld")
