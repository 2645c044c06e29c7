; What pool.ll needs of the processor.

declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare i64 @llvm.aarch64.get.fpsr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.set.fpsr(i64)
declare i64 @llvm.readcyclecounter()

; `yield` does nothing on most cores. `isb` waits about as long as x86's `pause`.
define internal void @pause() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

; The virtual counter runs at 24 MHz to 1 GHz, so this ticks from 1 to 60 times a second.
define internal i64 @clock() nounwind {
  %count = call i64 @llvm.readcyclecounter()
  %ticks = lshr i64 %count, 24
  ret i64 %ticks
}

; Rounds to nearest, keeps subnormals and traps nothing. Returns the state that it found.
define internal i64 @use_default_floats() nounwind {
  %control = call i64 @llvm.aarch64.get.fpcr()
  %status = call i64 @llvm.aarch64.get.fpsr()
  call void @llvm.aarch64.set.fpcr(i64 0)
  %high = shl i64 %status, 32
  %state = or i64 %high, %control
  ret i64 %state
}

define internal void @restore_floats(i64 %state) nounwind {
  %control = and i64 %state, 4294967295
  %status = lshr i64 %state, 32
  call void @llvm.aarch64.set.fpcr(i64 %control)
  call void @llvm.aarch64.set.fpsr(i64 %status)
  ret void
}
