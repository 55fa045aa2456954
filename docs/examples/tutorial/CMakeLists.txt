cmake_minimum_required(VERSION 3.13)
project(firmware C)

add_subdirectory(out/c digits)
add_executable(firmware main.c)
target_link_libraries(firmware PRIVATE digits)
