; Division and square root, which Hexagon has no instructions for. LLVM calls them by these names.
; They are hidden, as an internal one would be dropped as unused, and weak, so that two exported
; objects can be linked together. A divisor is never 0.

define weak hidden i64 @__hexagon_udivdi3(i64 %a, i64 %b) nounwind {
entry:
  %fits = icmp uge i64 %a, %b
  br i1 %fits, label %start, label %done
start:
  %a.zeros = call i64 @llvm.ctlz.i64(i64 %a, i1 false)
  %b.zeros = call i64 @llvm.ctlz.i64(i64 %b, i1 false)
  %places = sub i64 %b.zeros, %a.zeros
  %highest = shl i64 %b, %places
  br label %digit
digit:
  %left = phi i64 [%places, %start], [%fewer, %digit]
  %divisor = phi i64 [%highest, %start], [%halved, %digit]
  %rest = phi i64 [%a, %start], [%next.rest, %digit]
  %quotient = phi i64 [0, %start], [%next.quotient, %digit]
  %goes = icmp uge i64 %rest, %divisor
  %less = sub i64 %rest, %divisor
  %next.rest = select i1 %goes, i64 %less, i64 %rest
  %bit = zext i1 %goes to i64
  %doubled = shl i64 %quotient, 1
  %next.quotient = or i64 %doubled, %bit
  %halved = lshr i64 %divisor, 1
  %fewer = sub i64 %left, 1
  %is.last = icmp eq i64 %left, 0
  br i1 %is.last, label %done, label %digit
done:
  %whole = phi i64 [0, %entry], [%next.quotient, %digit]
  ret i64 %whole
}

define weak hidden i64 @__hexagon_divdi3(i64 %a, i64 %b) nounwind {
  %a.size = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %b.size = call i64 @llvm.abs.i64(i64 %b, i1 false)
  %size = call i64 @__hexagon_udivdi3(i64 %a.size, i64 %b.size)
  %signs = xor i64 %a, %b
  %differ = icmp slt i64 %signs, 0
  %negated = sub i64 0, %size
  %quotient = select i1 %differ, i64 %negated, i64 %size
  ret i64 %quotient
}

define weak hidden i32 @__hexagon_udivsi3(i32 %a, i32 %b) nounwind {
  %a.wide = zext i32 %a to i64
  %b.wide = zext i32 %b to i64
  %wide = call i64 @__hexagon_udivdi3(i64 %a.wide, i64 %b.wide)
  %quotient = trunc i64 %wide to i32
  ret i32 %quotient
}

define weak hidden i32 @__hexagon_divsi3(i32 %a, i32 %b) nounwind {
  %a.wide = sext i32 %a to i64
  %b.wide = sext i32 %b to i64
  %wide = call i64 @__hexagon_divdi3(i64 %a.wide, i64 %b.wide)
  %quotient = trunc i64 %wide to i32
  ret i32 %quotient
}

; Of a finite double that is not 0: its significand with bit 52 set, and the biased exponent.
define internal { i64, i64 } @unpack(double %x) nounwind {
  %bits = bitcast double %x to i64
  %size = and i64 %bits, u0x7FFFFFFFFFFFFFFF
  %zeros = call i64 @llvm.ctlz.i64(i64 %size, i1 false)
  %shift = call i64 @llvm.usub.sat.i64(i64 %zeros, i64 11)
  %moved = shl i64 %size, %shift
  %fraction = and i64 %moved, u0x000FFFFFFFFFFFFF
  %significand = or i64 %fraction, u0x0010000000000000
  %field = lshr i64 %moved, 52
  %exponent = sub i64 %field, %shift
  %first = insertvalue { i64, i64 } poison, i64 %significand, 0
  %both = insertvalue { i64, i64 } %first, i64 %exponent, 1
  ret { i64, i64 } %both
}

; Rounds 54 bits to nearest even. %rest is 0 only if there is nothing after them.
define internal double @pack(i64 %digits, i64 %rest, i64 %exponent) nounwind {
  %below = sub i64 1, %exponent
  %positive = call i64 @llvm.smax.i64(i64 %below, i64 0)
  %shift = call i64 @llvm.smin.i64(i64 %positive, i64 60)
  %kept = lshr i64 %digits, %shift
  %back = shl i64 %kept, %shift
  %lost = xor i64 %back, %digits
  %significand = lshr i64 %kept, 1
  %odd = and i64 %significand, 1
  %inexact = or i64 %lost, %rest
  %breaks.tie = or i64 %inexact, %odd
  %may.rise = call i64 @llvm.umin.i64(i64 %breaks.tie, i64 1)
  %rises = and i64 %kept, %may.rise
  ; The significand's leading bit adds the 1 that is missing from the exponent.
  %above = sub i64 %positive, %below
  %bounded = call i64 @llvm.smin.i64(i64 %above, i64 2046)
  %field = shl i64 %bounded, 52
  %truncated = add i64 %field, %significand
  %rounded = add i64 %truncated, %rises
  %bits = call i64 @llvm.umin.i64(i64 %rounded, i64 u0x7FF0000000000000)
  %size = bitcast i64 %bits to double
  ret double %size
}

define internal i1 @is_ordinary(double %x) nounwind {
  %bits = bitcast double %x to i64
  %size = and i64 %bits, u0x7FFFFFFFFFFFFFFF
  %less = sub i64 %size, 1
  %is = icmp ult i64 %less, u0x7FEFFFFFFFFFFFFF
  ret i1 %is
}

define weak hidden double @__hexagon_divdf3(double %a, double %b) nounwind {
entry:
  %a.ordinary = call i1 @is_ordinary(double %a)
  %b.ordinary = call i1 @is_ordinary(double %b)
  %ordinary = and i1 %a.ordinary, %b.ordinary
  br i1 %ordinary, label %start, label %special
special:
  ; With 0, infinity or NaN on either side, only the other's sign counts, and float32 can tell.
  %a.unit = call double @llvm.copysign.f64(double 1.0, double %a)
  %b.unit = call double @llvm.copysign.f64(double 1.0, double %b)
  %a.kind = select i1 %a.ordinary, double %a.unit, double %a
  %b.kind = select i1 %b.ordinary, double %b.unit, double %b
  %a.single = fptrunc double %a.kind to float
  %b.single = fptrunc double %b.kind to float
  %single = fdiv float %a.single, %b.single
  %widened = fpext float %single to double
  ret double %widened
start:
  %a.parts = call { i64, i64 } @unpack(double %a)
  %b.parts = call { i64, i64 } @unpack(double %b)
  %dividend = extractvalue { i64, i64 } %a.parts, 0
  %divisor = extractvalue { i64, i64 } %b.parts, 0
  %a.exponent = extractvalue { i64, i64 } %a.parts, 1
  %b.exponent = extractvalue { i64, i64 } %b.parts, 1
  %is.less = icmp ult i64 %dividend, %divisor
  %borrowed = zext i1 %is.less to i64
  %first = shl i64 %dividend, %borrowed
  %difference = sub i64 %a.exponent, %b.exponent
  %bias = sub i64 1023, %borrowed
  %exponent = add i64 %difference, %bias
  br label %digit
digit:
  %rest = phi i64 [%first, %start], [%next.rest, %digit]
  %digits = phi i64 [0, %start], [%next.digits, %digit]
  %goes = icmp uge i64 %rest, %divisor
  %taken = select i1 %goes, i64 %divisor, i64 0
  %less = sub i64 %rest, %taken
  %next.rest = shl i64 %less, 1
  %bit = zext i1 %goes to i64
  %doubled = shl i64 %digits, 1
  %next.digits = or i64 %doubled, %bit
  %is.short = icmp ult i64 %next.digits, u0x0020000000000000
  br i1 %is.short, label %digit, label %done
done:
  %size = call double @pack(i64 %next.digits, i64 %next.rest, i64 %exponent)
  %a.bits = bitcast double %a to i64
  %b.bits = bitcast double %b to i64
  %signs = xor i64 %a.bits, %b.bits
  %sign = bitcast i64 %signs to double
  %quotient = call double @llvm.copysign.f64(double %size, double %sign)
  ret double %quotient
}

define weak hidden double @__hexagon_sqrtdf2(double %x) nounwind {
entry:
  %ordinary = call i1 @is_ordinary(double %x)
  %negative = fcmp olt double %x, 0.0
  %positive = xor i1 %negative, true
  %has.digits = and i1 %ordinary, %positive
  br i1 %has.digits, label %start, label %special
special:
  %itself = select i1 %negative, double 0x7FF8000000000000, double %x
  ret double %itself
start:
  %parts = call { i64, i64 } @unpack(double %x)
  %significand = extractvalue { i64, i64 } %parts, 0
  %biased = extractvalue { i64, i64 } %parts, 1
  %twice = add i64 %biased, 1023
  %exponent = lshr i64 %twice, 1
  %odd = and i64 %twice, 1
  ; Two bits at a time are taken from the top.
  %shift = add i64 %odd, 10
  %first = shl i64 %significand, %shift
  br label %digit
digit:
  %waiting = phi i64 [%first, %start], [%next.waiting, %digit]
  %rest = phi i64 [0, %start], [%next.rest, %digit]
  %digits = phi i64 [0, %start], [%next.digits, %digit]
  %more = call i64 @llvm.fshl.i64(i64 %rest, i64 %waiting, i64 2)
  %next.waiting = shl i64 %waiting, 2
  %quadrupled = shl i64 %digits, 2
  %trial = or i64 %quadrupled, 1
  %goes = icmp uge i64 %more, %trial
  %taken = select i1 %goes, i64 %trial, i64 0
  %next.rest = sub i64 %more, %taken
  %bit = zext i1 %goes to i64
  %doubled = shl i64 %digits, 1
  %next.digits = or i64 %doubled, %bit
  %is.short = icmp ult i64 %next.digits, u0x0020000000000000
  br i1 %is.short, label %digit, label %done
done:
  %root = call double @pack(i64 %next.digits, i64 %next.rest, i64 %exponent)
  ret double %root
}

; A double has more than twice a float's digits, so rounding twice changes no root.
define weak hidden float @__hexagon_sqrtf(float %x) nounwind {
  %wide = fpext float %x to double
  %root = call double @__hexagon_sqrtdf2(double %wide)
  %narrow = fptrunc double %root to float
  ret float %narrow
}
