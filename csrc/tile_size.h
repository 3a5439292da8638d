// Every packed matrix is cut into tiles of 64 outputs. Where those are too few for the threads,
// they may take a tile in strips.
#pragma once

#include "simd.h"

namespace baton {

constexpr int kTile = 64;
constexpr int kTileVectors = kTile / kLanes;
constexpr int kWordBytes = kTile * 4;  // a 32-bit word of every output of a tile
constexpr int kMostStreams = 4;        // tiles that a lone row reads in turn (lone_row.h)
constexpr int kFewBlocks = 4;          // Up to this many register blocks of rows wait for memory.
constexpr int kStripOutputs = kLineVectors * kLanes;  // a cache line of 32-bit words

// One value for each output of a tile.
using TileSums = Floats[kTileVectors];

}  // namespace baton
