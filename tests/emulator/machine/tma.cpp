// The copy engine. A transfer holds its shared memory from issue, and moves its data as late as it may.
#include <cstring>
#include <stdexcept>

#include "machine.hpp"
#include "tensor_map.hpp"

namespace foveal::emulator {

// One chunk of shared memory and its place in global memory. Only `bytes` of it lie within the tensor.
struct Piece {
  u32 shared;
  int bytes;
  char* global;
};

struct BulkStore {
  std::vector<Piece> pieces;
  std::vector<Floats4> in_transit;
  bool read = false;
  Waiters waiters;
};

namespace {

constexpr int kChunk = SharedMemory::kChunk;

const plan::MapRequest& decode_map(const TensorMap& map) {
  const auto offset =
      reinterpret_cast<const char*>(&map) - static_cast<const char*>(machine->grid.parameters);
  if (offset < 0 || offset >= machine->grid.entry.parameter_bytes) {
    fail("a tensor map must be read in place from the kernel's parameters, and this one is a copy");
  }
  const auto& encoded = reinterpret_cast<const EncodedMap&>(map);
  if (encoded.tag != EncodedMap::kTag)
    fail("the tensor map at parameter offset %td was never encoded", offset);
  return encoded.request;
}

std::vector<Piece> box_pieces(const TensorMap& tensor_map, Corner corner, u32 shared, bool write) {
  check_box(tensor_map, corner);
  const plan::MapRequest& map = decode_map(tensor_map);
  const int element = size_of(map.type);
  const int row_bytes = static_cast<int>(map.box_columns) * element;
  self->block->shared.check("a box", shared, row_bytes * static_cast<int>(map.box_rows), 128);
  const auto inside = [&](int axis, i64 position) {
    return position >= 0 && position < i64(map.extent[axis]);
  };
  // A load is clipped at any column, but a store only between chunks.
  const i64 tensor_row_bytes = round_up<i64>(static_cast<i64>(map.extent[0]) * element, write ? kChunk : 1);
  std::vector<Piece> pieces;
  pieces.reserve(map.box_rows * row_bytes / kChunk);
  for (i64 row = corner.at[1]; row < corner.at[1] + i64{map.box_rows}; ++row) {
    const bool row_inside = inside(1, row) && inside(2, corner.at[2]) && inside(3, corner.at[3]);
    const i64 row_offset = static_cast<i64>(row * map.stride_bytes[0] + corner.at[2] * map.stride_bytes[1] +
                                            corner.at[3] * map.stride_bytes[2]);
    const i64 first = i64{corner.at[0]} * element;
    const i64 limit = row_inside ? tensor_row_bytes : 0;
    const i64 begin = greater<i64>(first, 0);
    const i64 end = lesser(first + row_bytes, limit);
    char* origin = static_cast<char*>(map.data) + row_offset;
    if (begin < end) check_global(origin + begin, end - begin, kChunk, write);
    for (i64 byte = first; byte < first + row_bytes; byte += kChunk, shared += kChunk) {
      const int bytes = byte < 0 ? 0 : static_cast<int>(clamped<i64>(limit - byte, 0, kChunk));
      pieces.push_back({swizzled(shared, map.swizzle_bytes), bytes, origin + byte});
    }
  }
  return pieces;
}

std::vector<Piece> run_pieces(const void* global, u32 shared, int bytes, bool write) {
  if (bytes < 0 || bytes % kChunk != 0) fail("a bulk copy of %d bytes: not a multiple of 16", bytes);
  self->block->shared.check("a bulk copy", shared, bytes, kChunk);
  if (bytes > 0) check_global(global, bytes, kChunk, write);
  std::vector<Piece> pieces;
  for (int byte = 0; byte < bytes; byte += kChunk) {
    pieces.push_back({shared + byte, kChunk, static_cast<char*>(const_cast<void*>(global)) + byte});
  }
  return pieces;
}

void start_load(std::vector<Piece> pieces, u32 barrier_address) {
  Block* block = self->block;
  Mbarrier* barrier = &find_mbarrier(barrier_address);
  for (const Piece& piece : pieces) block->shared.begin_write("a copy-engine load", piece.shared);
  ++block->transfers;
  // Half of the loads take their data at once: global memory must be ready from issue to completion.
  const auto copy = [block](const std::vector<Piece>& all) {
    for (const Piece& piece : all) {
      std::memset(block->shared.at(piece.shared), 0, kChunk);
      if (piece.bytes > 0) std::memcpy(block->shared.at(piece.shared), piece.global, piece.bytes);
    }
  };
  const bool early = machine->random() % 2 == 0;
  if (early) copy(pieces);
  machine->operations.push_back({[barrier] { return !barrier->waiters.empty(); },
                                 [=, pieces = std::move(pieces)] {
                                   if (!early) copy(pieces);
                                   for (const Piece& piece : pieces) block->shared.end_write(piece.shared);
                                   --block->transfers;
                                   deliver_bytes(*barrier, static_cast<int>(pieces.size()) * kChunk);
                                 },
                                 Unit::kLoads});
}

void write_to_global(const BulkStore& store) {
  for (std::size_t n = 0; n < store.pieces.size(); ++n) {
    const Piece& piece = store.pieces[n];
    if (piece.bytes > 0) std::memcpy(piece.global, &store.in_transit[n], piece.bytes);
  }
}

// Two operations in a row: reading shared memory, and writing global memory, which can outlive the block.
void start_store(std::vector<Piece> pieces) {
  Block* block = self->block;
  for (const Piece& piece : pieces) block->shared.begin_read("a bulk store", piece.shared);
  ++block->transfers;
  const auto store = std::make_shared<BulkStore>(BulkStore{std::move(pieces)});
  self->bulk_stores.push_back(store);
  ++self->stores.issued;
  const auto awaited = [store] { return !store->waiters.empty(); };
  const auto read = [=] {
    for (const Piece& piece : store->pieces) {
      store->in_transit.push_back(*reinterpret_cast<const Floats4*>(block->shared.at(piece.shared)));
      block->shared.end_read(piece.shared);
    }
    --block->transfers;
    store->read = true;
    wake(store->waiters);
    machine->operations.push_back({awaited, [store] { write_to_global(*store); }, Unit::kStores});
  };
  machine->operations.push_back({awaited, read, Unit::kStores});
}

}  // namespace

EncodedMap encode_map(const plan::MapRequest& request) {
  const auto require = [&](bool condition, const char* rule) {
    if (condition) return;
    throw std::runtime_error(
        text("the tensor map at parameter offset %zu is invalid: %s", request.parameter_offset, rule));
  };
  const int row_bytes = static_cast<int>(request.box_columns) * size_of(request.type);
  const int swizzle = request.swizzle_bytes;
  require(request.parameter_offset % 64 == 0, "it must be aligned to 64 bytes");
  require(request.data != nullptr && reinterpret_cast<std::uintptr_t>(request.data) % 16 == 0,
          "its data must be aligned to 16 bytes");
  for (const u64 extent : request.extent)
    require(extent >= 1 && extent <= 1ULL << 32, "extents are 1 to 2^32");
  for (const u64 stride : request.stride_bytes) {
    require(stride % 16 == 0 && stride < 1ULL << 40, "strides are multiples of 16 bytes, below 2^40");
  }
  for (const u32 side : {request.box_columns, request.box_rows}) {
    require(side >= 1 && side <= 256, "a box's sides are 1 to 256");
  }
  require(row_bytes % 16 == 0, "a box's rows are multiples of 16 bytes");
  require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128, "swizzles are 0, 32, 64 or 128");
  require(swizzle == 0 || row_bytes <= swizzle, "a box's rows must fit the swizzle");
  require(swizzle == 0 || row_bytes == swizzle, "rows narrower than the swizzle are not emulated");
  return {.request = request};
}

void check_map(const TensorMap& map) { decode_map(map); }

void check_box(const TensorMap& map, Corner corner) {
  if (i64{corner.at[0]} * size_of(decode_map(map).type) % kChunk != 0) {
    fail("a box starts at column %d, which is not a multiple of 16 bytes", corner.at[0]);
  }
}

void load_box(u32 destination, const TensorMap& map, Corner corner, u32 barrier) {
  start_load(box_pieces(map, corner, destination, false), barrier);
}

void store_box(const TensorMap& map, Corner corner, u32 source) {
  for (const int position : corner.at) {
    if (position < 0) fail("a stored box cannot start at the negative coordinate %d", position);
  }
  start_store(box_pieces(map, corner, source, true));
}

void load_bytes(u32 destination, const void* source, int bytes, u32 barrier) {
  start_load(run_pieces(source, destination, bytes, false), barrier);
}

void store_bytes(void* destination, u32 source, int bytes) {
  start_store(run_pieces(destination, source, bytes, true));
}

void commit_stores() { self->stores.commit(); }

void wait_stores(int pending) {
  for (int& next = self->stores_read; next < self->stores.before(pending); ++next) {
    BulkStore& store = *self->bulk_stores[next];
    while (!store.read) suspend_on(store.waiters, {"a bulk store"});
  }
}

}  // namespace foveal::emulator
