// The tensor cores' instructions, and the loads and stores of their fragments.
#pragma once
#include "tma.h"

// ldmatrix and stmatrix. Eight lanes name the rows of each matrix, and four lanes hold each row, or each column.
inline Step matrix_transfer(Words& words) {
  words.need({"sync", "aligned", "m8n8", "b16"}), words.one_of({"shared", "shared::cta"});
  const int count = 1 << words.one_of({"x1", "x2", "x4"});
  const bool is_turned = words.take("trans"), loads = words.name == "ldmatrix";
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    require(lanes == ALL_LANES, "needs a whole warp");
    uint16_t rows[32][8];
    auto address = [&](int row) { return address_at(warp, x, loads ? count : 0, row); };
    for (int row = 0; loads && row < 8 * count; row++)
      warp.block.read_shared(rows[row], address(row), 16, warp.now(), warp.clock);
    for (int n = 0; n < count; n++)
      EACH_LANE(lanes) {
        auto element = [&](int at) { return is_turned ? &rows[8 * n + at][lane / 4] : &rows[8 * n + lane / 4][at]; };
        uint16_t *low = element(lane % 4 * 2), *high = element(lane % 4 * 2 + 1);
        u64& held = warp[x[loads ? n : 2 + n]][lane];
        if (loads) held = *low | u32(*high) << 16;
        else *low = held, *high = held >> 16;
      }
    for (int row = 0; !loads && row < 8 * count; row++)
      warp.block.write_shared(address(row), rows[row], 16, warp.now(), warp.clock);
    return DONE;
  };
}

// One warp's part of a product: up to 16 rows.
struct Product {
  Type sum, factor;
  int rows, columns, depth;

  explicit Product(Words& words) : sum(words.type()), factor(words.type()) {
    const Type other = words.type();
    require(other.kind == factor.kind && other.bits == factor.bits && factor.is_float() && sum.bits >= 32,
            "is unknown");
    require(sscanf(words.rest.at(0).c_str(), "m%dn%dk%d", &rows, &columns, &depth) == 3, "is unknown");
    words.take(words.rest[0]), rows = std::min(rows, 16);
  }

  using Matrix = double[16][256];  // by depth, and then by row or column
  int packed() const { return factor.bits == 16 ? 2 : 1; }
  int registers_for(int lines) const { return lines * depth / packed() / 32; }
  int sums() const { return rows * columns / 32; }

  // A register has 8 lines, each in four lanes. The next one has the next 8 lines, or else goes deeper.
  void from_registers(Matrix& matrix, int lines, Warp& warp, const int* registers) const {
    for (int n = 0; n < registers_for(lines); n++)
      EACH_LANE(ALL_LANES)
        for (int part = 0; part < packed(); part++) {
          const int line = n % (lines / 8) * 8 + lane / 4, deep = (n / (lines / 8) * 4 + lane % 4) * packed() + part;
          matrix[deep][line] = factor.value(warp[registers[n]][lane] >> 16 * part);
        }
  }

  // The canonical layouts of the PTX manual, in pieces of 16 bytes.
  void from_shared(Matrix& matrix, int first, int lines, Warp& warp, u64 descriptor, bool is_turned) const {
    const u32 widths[] = {16, 128, 64, 32}, width = widths[descriptor >> 62], each = 16 / factor.bytes();
    const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
    const u32 stride = (descriptor >> 32 & 0x3fff) << 4;
    require(!(descriptor >> 49 & 7), "is unknown with a base offset");
    for (int line = first; line < first + lines; line += is_turned ? each : 1)
      for (int deep = 0; deep < depth; deep += is_turned ? 1 : each) {
        const u32 across = line * factor.bytes();
        const u32 offset = !is_turned ? line % 8 * width + line / 8 * stride + deep / each * (width > 16 ? 16 : leading)
                           : width > 16
                               ? across % width + across / width * leading + deep % 8 * width + deep / 8 * stride
                               : across / 16 * stride + deep % 8 * 16 + deep / 8 * leading;
        u8 piece[16 + 4];
        const Access access{warp.product_agent(), warp.products + 1};
        warp.block.read_shared(piece, swizzled(start + offset, width), 16, access, warp.clock);
        for (u32 n = 0; n < each; n++) {
          u32 bits;
          memcpy(&bits, piece + n * factor.bytes(), 4);
          (is_turned ? matrix[deep][line - first + n] : matrix[deep + n][line - first]) = factor.value(bits);
        }
      }
  }

  // Tensor cores cut a sum off towards 0.
  u64 cut(double x) const {
    const u64 nearest = sum.rounded(x);
    return nearest - (std::isfinite(sum.value(nearest)) && fabs(sum.value(nearest)) > fabs(x));
  }

  void add(const Matrix& a, const Matrix& b, Warp& warp, const int* results, const int* before) const {
    for (int row = 0; row < rows; row++)
      for (int first = 0; first < columns; first += 8) {
        double totals[8] = {};
        for (int deep = 0; deep < depth; deep++)
          for (int n = 0; n < 8; n++) totals[n] += a[deep][row] * b[deep][first + n];
        for (int n = 0; n < 8; n++) {
          const int at = first / 2 + row / 8 * 2 + n % 2, lane = row % 8 * 4 + n / 2;
          warp[results[at]][lane] = cut(totals[n] + (before ? sum.value(warp[before[at]][lane]) : 0));
        }
      }
  }
};

inline Step warp_product(Words& words) {
  words.need({"sync", "aligned", "row", "col"});
  const Product product(words);
  require(words.type().bits == product.sum.bits, "is unknown");
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    require(lanes == ALL_LANES, "needs a whole warp");
    Product::Matrix a, b;
    const int *left = &x[product.sums()], *right = left + product.registers_for(product.rows);
    product.from_registers(a, product.rows, warp, left), product.from_registers(b, 8, warp, right);
    return product.add(a, b, warp, &x[0], right + product.registers_for(8)), DONE;
  };
}

// The four warps share each read of a matrix, so a product has ended for all of them or for none.
inline Outcome await_products(Warp& warp, Lanes, const Operands& x) {
  const u32 running = warp[x[0]][0];
  for (int n = 0; n < 4; n++)
    if (warp.block.warps.at(warp.index / 4 * 4 + n).products + running < warp.products) return WAIT;
  return await_groups(warp, warp.product_agent(), warp.products, running), DONE;
}

inline Step warpgroup_product(Words& words) {
  words.need({"sync", "aligned"});
  if (words.take("fence")) return nothing;
  if (words.take("wait_group")) return await_products;
  if (Step step = group_step(words, PRODUCTS, &Warp::products)) return step;
  words.need({"mma_async"});
  return [product = Product(words)](Warp& warp, Lanes lanes, const Operands& x) {
    require(lanes == ALL_LANES, "needs a whole warp");
    // After the sums: A, B, whether to add, two signs, and for halves whether each shared matrix is turned.
    const int sums = product.sums(), others = x.size() - sums;
    const bool is_half = product.factor.bits == 16, is_held = others > 7;
    const int* right = &x[sums + (is_held ? 4 : 1)];
    auto number = [&](int operand) { return warp[operand][0]; };
    require(number(right[2]) == 1 && number(right[3]) == 1, "is unknown with a negated matrix");
    Product::Matrix a, b;
    if (is_held) product.from_registers(a, 16, warp, &x[sums]);
    else product.from_shared(a, warp.index % 4 * 16, 16, warp, number(x[sums]), is_half && number(right[4]));
    product.from_shared(b, 0, product.columns, warp, number(right[0]), is_half && number(x.back()));
    product.add(a, b, warp, &x[0], number(right[1]) & 1 ? &x[0] : nullptr);
    for (int n = 0; n < sums + 4 * is_held; n++)
      (n < sums ? warp.written_by_product : warp.read_by_product)[x[n]] = warp.products + 1;
    return DONE;
  };
}
