; A worker's link to the host. It reads on standard input, and writes records of two words: a step,
; or -1 for the end of a call, and the packets that the emulator counted.

; LLVM has no assembler for Hexagon here, so these are instruction words.
; r6 = r3; trap0(#1); jumpr r31
@system_call = internal constant [3 x i32] [i32 u0x7063c006, i32 u0x5400c004, i32 u0x529fc000],
    section ".text.system_call", align 16
; r0 = c20; jumpr r31
@count_packets = internal constant [2 x i32] [i32 u0x6a14c000, i32 u0x529fc000],
    section ".text.count_packets", align 16

; Repeats a read (63) or a write (64) until all is moved. The worker ends if the host has gone.
define internal void @move(i32 %call, i32 %stream, ptr %data, i32 %bytes) nounwind {
entry:
  br label %test
test:
  %done = phi i32 [0, %entry], [%further, %attempt]
  %left = sub i32 %bytes, %done
  %is.all = icmp eq i32 %left, 0
  br i1 %is.all, label %end, label %attempt
attempt:
  %from = getelementptr i8, ptr %data, i32 %done
  %moved = call i32 @system_call(i32 %stream, ptr %from, i32 %left, i32 %call)
  %counted = call i32 @llvm.smax.i32(i32 %moved, i32 0)
  %further = add i32 %done, %counted
  %has.moved = icmp sgt i32 %moved, 0
  %was.interrupted = icmp eq i32 %moved, -4
  %goes.on = or i1 %has.moved, %was.interrupted
  br i1 %goes.on, label %test, label %exit
exit:
  %never = call i32 @system_call(i32 0, ptr null, i32 0, i32 93)
  unreachable
end:
  ret void
}

define void @receive(ptr %data, i32 %bytes) nounwind {
  call void @move(i32 63, i32 0, ptr %data, i32 %bytes)
  ret void
}

define void @send(ptr %data, i32 %bytes) nounwind {
  call void @move(i32 64, i32 1, ptr %data, i32 %bytes)
  ret void
}

define void @report(i32 %step, i32 %packets) nounwind {
  %record = alloca [2 x i32]
  %second = getelementptr i32, ptr %record, i32 1
  store i32 %step, ptr %record
  store i32 %packets, ptr %second
  call void @send(ptr %record, i32 8)
  ret void
}

define void @launch(ptr %scratch, i32 %step, ptr %kernel, i32 %tasks, ptr %bases, ptr %places)
    nounwind {
entry:
  br label %run
run:
  %task = phi i32 [0, %entry], [%next, %run]
  %wide = zext i32 %task to i64
  %before = call i32 @count_packets()
  call void %kernel(ptr %bases, ptr %places, ptr %scratch, i64 %wide)
  %after = call i32 @count_packets()
  %packets = sub i32 %after, %before
  call void @report(i32 %step, i32 %packets)
  %next = add i32 %task, 1
  %more = icmp ult i32 %next, %tasks
  br i1 %more, label %run, label %end
end:
  ret void
}
