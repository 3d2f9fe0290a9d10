#pragma once

#include <string>

namespace tessera::detail {

/// "rank 3: message"
std::string about_rank(int rank, std::string_view message);

void flush_output();
/// "name: message" on stderr, after all that the program has printed.
void print_failure(const std::string& program_name, const std::string& message);
/// Ends the process with status 1. MPI_Finalize would wait for the others, and destructors might.
[[noreturn]] void exit_now();

}  // namespace tessera::detail
