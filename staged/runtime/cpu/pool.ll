; The launch walker and the workers' loop. Neither holds the GIL.
;
; A launch's tasks are dealt out as one range for each thread. A thread takes from the front of its
; own range, then from the back of the others', so the caller never waits for a worker to wake.
; A range is one word: its end in the high half, its next task in the low.

%Launch = type { ptr, i64, ptr, i64 }         ; kernel, tasks, places, whether it joins the last. For
                                              ; a jump: null, where to, its flag's place or null, 0
%Call = type { ptr, i64, ptr, ptr, i64 }      ; launches, their count, bases, scratch, its stride
%Line = type { i64, [15 x i64] }              ; one word, alone on its cache lines
; threads, yield(), call, launch, closing, padding, then: running, generation, finished, ranges
%Pool = type { i64, ptr, ptr, ptr, i64, [11 x i64], %Line, %Line, %Line, [0 x %Line] }

; The tasks of launches that are joined are numbered on from the first one's.
define internal void @run_task(ptr %call, ptr %first, i64 %thread, i64 %number) nounwind {
entry:
  br label %find
find:
  %launch = phi ptr [%first, %entry], [%next, %find]
  %task = phi i64 [%number, %entry], [%beyond, %find]
  %l = load %Launch, ptr %launch
  %tasks = extractvalue %Launch %l, 1
  %next = getelementptr %Launch, ptr %launch, i64 1
  %beyond = sub i64 %task, %tasks
  %is_here = icmp ult i64 %task, %tasks
  br i1 %is_here, label %found, label %find
found:
  %c = load %Call, ptr %call
  %kernel = extractvalue %Launch %l, 0
  %places = extractvalue %Launch %l, 2
  %bases = extractvalue %Call %c, 2
  %all_scratch = extractvalue %Call %c, 3
  %stride = extractvalue %Call %c, 4
  %offset = mul i64 %thread, %stride
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  call void %kernel(ptr %bases, ptr %places, ptr %scratch, i64 %task)
  ret void
}

; Runs tasks until no range has any left.
define internal void @take_tasks(ptr %pool, i64 %thread) nounwind {
entry:
  %threads = load i64, ptr %pool
  %call.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  br label %visit
visit:
  %distance = phi i64 [0, %entry], [%further, %exhausted]
  %unwrapped = add i64 %thread, %distance
  %owner = urem i64 %unwrapped, %threads
  %own = icmp eq i64 %distance, 0
  %range.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %owner
  br label %look
look:
  %range = load atomic i64, ptr %range.at acquire, align 8
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ult i64 %next, %end
  br i1 %any, label %claim, label %exhausted
claim:
  %change = select i1 %own, i64 1, i64 -4294967296
  %shorter = add i64 %range, %change
  %exchange = cmpxchg ptr %range.at, i64 %range, i64 %shorter acq_rel acquire, align 8
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  ; Read only now: the launch cannot change while one of its tasks is unfinished.
  %call = load ptr, ptr %call.at
  %launch = load ptr, ptr %launch.at
  %last = sub i64 %end, 1
  %task = select i1 %own, i64 %next, i64 %last
  call void @run_task(ptr %call, ptr %launch, i64 %thread, i64 %task)
  %ignored = atomicrmw add ptr %finished, i64 1 release, align 8
  br label %look
exhausted:
  %further = add i64 %distance, 1
  %more = icmp ult i64 %further, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

; One turn of a waiting loop. Now and then it lets a descheduled thread have the core.
define internal void @wait_a_moment(ptr %pool, i64 %turns) nounwind {
entry:
  call void @pause()
  %low = and i64 %turns, 255
  %due = icmp eq i64 %low, 255
  br i1 %due, label %give_way, label %done
give_way:
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %yield = load ptr, ptr %yield.at
  call void %yield()
  br label %done
done:
  ret void
}

define internal void @run_in_parallel(ptr %pool, ptr %call, ptr %launch, i64 %tasks) nounwind {
entry:
  %threads = load i64, ptr %pool
  %call.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %generation = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store ptr %call, ptr %call.at
  store ptr %launch, ptr %launch.at
  store atomic i64 0, ptr %finished monotonic, align 8
  br label %deal
deal:
  %owner = phi i64 [0, %entry], [%dealt, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %dealt = add i64 %owner, 1
  %share = mul i64 %dealt, %tasks
  %end = udiv i64 %share, %threads
  %high = shl i64 %end, 32
  %range = or i64 %high, %start
  %range.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %owner
  store atomic i64 %range, ptr %range.at release, align 8
  %more = icmp ult i64 %dealt, %threads
  br i1 %more, label %deal, label %work
work:
  %previous = load atomic i64, ptr %generation monotonic, align 8
  %current = add i64 %previous, 1
  store atomic i64 %current, ptr %generation release, align 8
  call void @take_tasks(ptr %pool, i64 0)
  br label %check
check:
  %turns = phi i64 [0, %work], [%turned, %wait]
  %count = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %count, %tasks
  br i1 %all, label %done, label %wait
wait:
  call void @wait_a_moment(ptr %pool, i64 %turns)
  %turned = add i64 %turns, 1
  br label %check
done:
  ret void
}

; Runs a call from the step `first`, on the pool if there is one and no other call has it. Returns
; the step to go on from, or 0 at the end. Taking the pool here, and not in Python, means that no
; KeyboardInterrupt can come between that and giving it back.
define i64 @run(ptr %pool, ptr %call, ptr %arrays, i64 %array_count, i64 %first) nounwind {
entry:
  %floats = call i64 @use_default_floats()
  %running = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %has_pool = icmp ne ptr %pool, null
  br i1 %has_pool, label %ask, label %walk
ask:
  %exchange = cmpxchg ptr %running, i64 0, i64 1 acquire monotonic, align 8
  %granted = extractvalue { i64, i1 } %exchange, 1
  br label %walk
walk:
  %taken = phi i1 [false, %entry], [%granted, %ask]
  %helpers = select i1 %taken, ptr %pool, ptr null
  %next = call i64 @walk(ptr %helpers, ptr %call, ptr %arrays, i64 %array_count, i64 %first)
  br i1 %taken, label %give_back, label %done
give_back:
  store atomic i64 0, ptr %running release, align 8
  br label %done
done:
  call void @restore_floats(i64 %floats)
  ret i64 %next
}

; Runs the launches in turn. With a null pool, all on this thread. After a fraction of a second it
; returns at the next jump or large launch, so that Python can handle a signal.
; `arrays` is a Python tuple of NumPy arrays, whose data become the call's first bases. Asking
; NumPy for an address takes longer than a whole small call. Nothing read here can change, so the
; GIL is not needed.
define internal i64 @walk(ptr %pool, ptr %call, ptr %arrays, i64 %array_count, i64 %first) nounwind {
start:
  %started = call i64 @clock()
  %c = load %Call, ptr %call
  %bases = extractvalue %Call %c, 2
  %items = getelementptr i8, ptr %arrays, i64 TUPLE_ITEMS
  br label %next_array
next_array:
  %read = phi i64 [0, %start], [%read_after, %read_array]
  %unread = icmp ult i64 %read, %array_count
  br i1 %unread, label %read_array, label %entry
read_array:
  %item.at = getelementptr ptr, ptr %items, i64 %read
  %item = load ptr, ptr %item.at
  %data.at = getelementptr i8, ptr %item, i64 ARRAY_DATA
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %bases, i64 %read
  store ptr %data, ptr %slot
  %read_after = add i64 %read, 1
  br label %next_array
entry:
  %launches = extractvalue %Call %c, 0
  %count = extractvalue %Call %c, 1
  %has_pool = icmp ne ptr %pool, null
  br label %next_launch
next_launch:
  %position = phi i64 [%first, %entry], [%following, %parallel], [%following, %serial],
                      [%tasks, %jump], [%decided, %test]
  %more = icmp ult i64 %position, %count
  br i1 %more, label %choose, label %done
choose:
  %launch = getelementptr %Launch, ptr %launches, i64 %position
  %l = load %Launch, ptr %launch
  %own_tasks = extractvalue %Launch %l, 1
  br label %gather
gather:
  %last = phi i64 [%position, %choose], [%following, %look_ahead]
  %tasks = phi i64 [%own_tasks, %choose], [%together, %look_ahead]
  %following = add i64 %last, 1
  %has_next = icmp ult i64 %following, %count
  br i1 %has_next, label %look_ahead, label %gathered
look_ahead:
  %other.at = getelementptr %Launch, ptr %launches, i64 %following
  %other = load %Launch, ptr %other.at
  %other_tasks = extractvalue %Launch %other, 1
  %together = add i64 %tasks, %other_tasks
  %flag_of_joining = extractvalue %Launch %other, 3
  %is_short = icmp ult i64 %together, 2147483648
  %wishes = icmp ne i64 %flag_of_joining, 0
  %joins = and i1 %wishes, %is_short
  br i1 %joins, label %gather, label %gathered
gathered:
  %kernel = extractvalue %Launch %l, 0
  %place = extractvalue %Launch %l, 2
  %is_jump = icmp eq ptr %kernel, null
  %always = icmp eq ptr %place, null
  %several = icmp ugt i64 %tasks, 1
  %is_slow = select i1 %is_jump, i1 %always, i1 %several
  %has_begun = icmp ne i64 %position, 0
  %may_pause = and i1 %is_slow, %has_begun
  br i1 %may_pause, label %look_at_clock, label %step
look_at_clock:
  %now = call i64 @clock()
  %elapsed = sub i64 %now, %started
  %is_due = icmp ugt i64 %elapsed, 1
  br i1 %is_due, label %pause, label %step
pause:
  ret i64 %position
step:
  br i1 %is_jump, label %jump, label %launch_it
jump:
  br i1 %always, label %next_launch, label %test
test:
  %where = load { i64, i64 }, ptr %place
  %number = extractvalue { i64, i64 } %where, 0
  %offset = extractvalue { i64, i64 } %where, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %number
  %base = load ptr, ptr %base.at
  %flag.at = getelementptr i8, ptr %base, i64 %offset
  %flag = load i32, ptr %flag.at
  %lowered = icmp eq i32 %flag, 0
  %decided = select i1 %lowered, i64 %tasks, i64 %following
  br label %next_launch
launch_it:
  %shared = and i1 %has_pool, %several
  br i1 %shared, label %parallel, label %serial
parallel:
  call void @run_in_parallel(ptr %pool, ptr %call, ptr %launch, i64 %tasks)
  br label %next_launch
serial:
  %task = phi i64 [0, %launch_it], [%next_task, %one_task]
  %left = icmp ult i64 %task, %tasks
  br i1 %left, label %one_task, label %next_launch
one_task:
  call void @run_task(ptr %call, ptr %launch, i64 0, i64 %task)
  %next_task = add i64 %task, 1
  br label %serial
done:
  ret i64 0
}

; A worker's loop. It returns, to sleep, after `patience` turns in which no call was running.
; A daemon thread's call may go on at exit, so `closing` ends it too.
define void @serve(ptr %pool, i64 %thread, i64 %patience) nounwind {
entry:
  %floats = call i64 @use_default_floats()
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %running.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %generation = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %work
work:
  %served = load atomic i64, ptr %generation acquire, align 8
  call void @take_tasks(ptr %pool, i64 %thread)
  br label %check
check:
  %turns = phi i64 [0, %work], [%turned, %wait]
  %current = load atomic i64, ptr %generation monotonic, align 8
  %closing = load atomic i64, ptr %closing.at monotonic, align 8
  %is_open = icmp eq i64 %closing, 0
  br i1 %is_open, label %look, label %done
look:
  %fresh = icmp ne i64 %current, %served
  br i1 %fresh, label %work, label %wait
wait:
  call void @wait_a_moment(ptr %pool, i64 %turns)
  %turned = add i64 %turns, 1
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %busy = icmp ne i64 %running, 0
  %patient = icmp ult i64 %turned, %patience
  %stay = or i1 %busy, %patient
  br i1 %stay, label %check, label %done
done:
  ret void
}
