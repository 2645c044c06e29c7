; Moves part of a vector, and narrow elements, with nothing but whole vectors. Only aligned blocks
; that hold a wanted byte are touched, so the end of a buffer needs no padding.

define internal <32 x i32> @hvx_load(ptr %at, i32 %bytes) alwaysinline nounwind {
  %first = call ptr @llvm.ptrmask.p0.i32(ptr %at, i32 -128)
  %last = call ptr @hvx_last_block(ptr %at, i32 %bytes)
  %low = load <32 x i32>, ptr %first, align 128
  %high = load <32 x i32>, ptr %last, align 128
  %shift = ptrtoint ptr %at to i32
  %wanted = call <32 x i32> @llvm.hexagon.V6.valignb.128B(<32 x i32> %high, <32 x i32> %low, i32 %shift)
  ret <32 x i32> %wanted
}

define internal void @hvx_store(ptr %at, i32 %bytes, <32 x i32> %x) alwaysinline nounwind {
  %first = call ptr @llvm.ptrmask.p0.i32(ptr %at, i32 -128)
  %last = call ptr @hvx_last_block(ptr %at, i32 %bytes)
  %address = ptrtoint ptr %at to i32
  %shift = and i32 %address, 127
  %turned = call <32 x i32> @llvm.hexagon.V6.vlalignb.128B(<32 x i32> %x, <32 x i32> %x, i32 %shift)
  %data = bitcast <32 x i32> %turned to <128 x i8>
  %starts = call <128 x i8> @hvx_bytes(i32 %shift)
  %count = call <128 x i8> @hvx_bytes(i32 %bytes)
  ; Each byte's distance from %at, in the first block and then in the next.
  %near = sub <128 x i8> <
    i8 0, i8 1, i8 2, i8 3, i8 4, i8 5, i8 6, i8 7, i8 8, i8 9, i8 10, i8 11, i8 12, i8 13, i8 14,
    i8 15, i8 16, i8 17, i8 18, i8 19, i8 20, i8 21, i8 22, i8 23, i8 24, i8 25, i8 26, i8 27,
    i8 28, i8 29, i8 30, i8 31, i8 32, i8 33, i8 34, i8 35, i8 36, i8 37, i8 38, i8 39, i8 40,
    i8 41, i8 42, i8 43, i8 44, i8 45, i8 46, i8 47, i8 48, i8 49, i8 50, i8 51, i8 52, i8 53,
    i8 54, i8 55, i8 56, i8 57, i8 58, i8 59, i8 60, i8 61, i8 62, i8 63, i8 64, i8 65, i8 66,
    i8 67, i8 68, i8 69, i8 70, i8 71, i8 72, i8 73, i8 74, i8 75, i8 76, i8 77, i8 78, i8 79,
    i8 80, i8 81, i8 82, i8 83, i8 84, i8 85, i8 86, i8 87, i8 88, i8 89, i8 90, i8 91, i8 92,
    i8 93, i8 94, i8 95, i8 96, i8 97, i8 98, i8 99, i8 100, i8 101, i8 102, i8 103, i8 104, i8 105,
    i8 106, i8 107, i8 108, i8 109, i8 110, i8 111, i8 112, i8 113, i8 114, i8 115, i8 116, i8 117,
    i8 118, i8 119, i8 120, i8 121, i8 122, i8 123, i8 124, i8 125, i8 126, i8 127>, %starts
  %far = xor <128 x i8> %near, splat (i8 -128)
  %in.first = icmp ult <128 x i8> %near, %count
  %in.last = icmp ult <128 x i8> %far, %count
  call void @llvm.masked.store.v128i8.p0(<128 x i8> %data, ptr align 128 %first, <128 x i1> %in.first)
  call void @llvm.masked.store.v128i8.p0(<128 x i8> %data, ptr align 128 %last, <128 x i1> %in.last)
  ret void
}

define internal ptr @hvx_last_block(ptr %at, i32 %bytes) alwaysinline nounwind {
  %distance = sub i32 %bytes, 1
  %byte = getelementptr i8, ptr %at, i32 %distance
  %block = call ptr @llvm.ptrmask.p0.i32(ptr %byte, i32 -128)
  ret ptr %block
}

define internal <128 x i8> @hvx_bytes(i32 %byte) alwaysinline nounwind {
  %words = call <32 x i32> @llvm.hexagon.V6.lvsplatb.128B(i32 %byte)
  %bytes = bitcast <32 x i32> %words to <128 x i8>
  ret <128 x i8> %bytes
}

define internal <32 x i32> @hvx_from_u16(<32 x i32> %x) alwaysinline nounwind {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackuh.128B(<32 x i32> %x)
  %words = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx_from_u8(<32 x i32> %x) alwaysinline nounwind {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackub.128B(<32 x i32> %x)
  %halves = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  %words = call <32 x i32> @hvx_from_u16(<32 x i32> %halves)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx_from_i16(<32 x i32> %x) alwaysinline nounwind {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackh.128B(<32 x i32> %x)
  %words = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx_from_i8(<32 x i32> %x) alwaysinline nounwind {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackb.128B(<32 x i32> %x)
  %halves = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  %words = call <32 x i32> @hvx_from_i16(<32 x i32> %halves)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx_to_16(<32 x i32> %x) alwaysinline nounwind {
  %halves = call <32 x i32> @llvm.hexagon.V6.vpackeh.128B(<32 x i32> %x, <32 x i32> %x)
  ret <32 x i32> %halves
}

define internal <32 x i32> @hvx_to_8(<32 x i32> %x) alwaysinline nounwind {
  %halves = call <32 x i32> @hvx_to_16(<32 x i32> %x)
  %bytes = call <32 x i32> @llvm.hexagon.V6.vpackeb.128B(<32 x i32> %halves, <32 x i32> %halves)
  ret <32 x i32> %bytes
}
