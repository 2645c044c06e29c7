; What pool.ll needs of the processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare i64 @llvm.readcyclecounter()

define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

; It ticks about ten times a second.
define internal i64 @clock() nounwind {
  %cycles = call i64 @llvm.readcyclecounter()
  %ticks = lshr i64 %cycles, 28
  ret i64 %ticks
}

; Rounds to nearest, keeps subnormals and traps nothing. Returns the state that it found.
define internal i64 @use_default_floats() nounwind {
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %found = load i32, ptr %word
  %flags = and i32 %found, 63
  %default = or i32 %flags, 8064
  store i32 %default, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  %state = zext i32 %found to i64
  ret i64 %state
}

define internal void @restore_floats(i64 %state) nounwind {
  %word = alloca i32
  %found = trunc i64 %state to i32
  store i32 %found, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}
