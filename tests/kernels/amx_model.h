// Runs AMX instructions on a processor that lacks them, for driver.cpp: each raises SIGILL, and is decoded and carried out
// here as Intel's manual describes it. What would fault on the real unit aborts.
#pragma once

#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx_model {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

inline thread_local Config config;
inline thread_local uint8_t tiles[8][16][64];

inline void require(bool holds) {
  if (!holds) std::abort();
}

inline void multiply(int sums, int left, int right) {  // tdpbsud: signed bytes times unsigned ones
  require(sums != left && sums != right && left != right && config.rows[sums] == config.rows[left]);
  require(config.row_bytes[sums] == config.row_bytes[right] && config.row_bytes[left] == 4 * config.rows[right]);
  for (int row = 0; row < config.rows[sums]; row++) {
    for (int column = 0; column < config.row_bytes[sums]; column += 4) {
      int32_t sum;
      std::memcpy(&sum, &tiles[sums][row][column], 4);
      for (int term = 0; term < config.row_bytes[left]; term++) {
        sum += int8_t(tiles[left][row][term]) * tiles[right][term / 4][column + term % 4];
      }
      std::memcpy(&tiles[sums][row][column], &sum, 4);
    }
  }
}

inline void execute(int, siginfo_t*, void* context) {
  static constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                       REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const uint8_t* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  require(code[0] == 0xc4 && (code[1] & 0x1f) == 2);  // VEX, in the map 0F38
  const int high_index = code[1] & 0x40 ? 0 : 8, high_base = code[1] & 0x20 ? 0 : 8, third = ~code[2] >> 3 & 15;
  const int opcode = code[3] << 4 | (code[2] & 3), mode = code[4] >> 6, tile = code[4] >> 3 & 7, second = code[4] & 7;
  int length = 5, base = second;
  int64_t stride = 0;
  if (mode != 3 && second == 4) {
    const int scaled = code[length++], index = (scaled >> 3 & 7) | high_index;
    base = scaled & 7, stride = index == 4 ? 0 : registers[kRegisters[index]] << (scaled >> 6);
  }
  require(mode != 2);
  uint8_t* memory = reinterpret_cast<uint8_t*>(registers[kRegisters[base | high_base]]) + (mode == 1 ? int8_t(code[length++]) : 0);
  registers[REG_RIP] += length;

  if (opcode == 0x490) {  // tilerelease, or ldtilecfg
    mode == 3 ? std::memset(&config, 0, sizeof config) : std::memcpy(&config, memory, sizeof config);
    for (int at = 0; at < 16; at++) require(config.rows[at] <= (at < 8 ? 16 : 0) && config.row_bytes[at] <= (at < 8 ? 64 : 0));
    return (void)std::memset(tiles, 0, sizeof tiles);
  }
  require(config.palette == 1 && config.start_row == 0 && config.rows[tile] && config.row_bytes[tile] % 4 == 0);
  if (opcode == 0x493) return (void)std::memset(tiles[tile], 0, sizeof tiles[tile]);  // tilezero
  if (opcode == 0x5e2) return multiply(tile, second, third);
  require(opcode == 0x4b3 || opcode == 0x4b2);  // tileloadd, or tilestored
  for (int row = 0; row < config.rows[tile]; row++, memory += stride) {
    opcode == 0x4b3 ? std::memcpy(tiles[tile][row], memory, config.row_bytes[tile])
                    : std::memcpy(memory, tiles[tile][row], config.row_bytes[tile]);
  }
}

inline void install() {
  struct sigaction action = {};
  action.sa_sigaction = execute, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace amx_model
