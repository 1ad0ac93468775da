#pragma once

namespace torch_peer::nvidia {

// One thread loads and stores one 32-bit word. The driver compiles it for the GPU at hand, so no
// toolkit is needed. Volatile accesses keep the multiprocessor's cache from hiding the link.
inline constexpr char kCopyKernelName[] = "copy_words";
inline constexpr char kCopyKernel[] = R"ptx(
.version 6.0
.target sm_50
.address_size 64

.visible .entry copy_words(.param .u64 to, .param .u64 from, .param .u32 words)
{
  .reg .pred %past_end;
  .reg .b32 %block, %width, %thread, %index, %count, %word;
  .reg .b64 %offset, %target, %source;

  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %index, %block, %width, %thread;
  ld.param.u32 %count, [words];
  setp.ge.u32 %past_end, %index, %count;
  @%past_end bra done;

  mul.wide.u32 %offset, %index, 4;
  ld.param.u64 %source, [from];
  ld.param.u64 %target, [to];
  cvta.to.global.u64 %source, %source;
  cvta.to.global.u64 %target, %target;
  add.u64 %source, %source, %offset;
  add.u64 %target, %target, %offset;
  ld.volatile.global.u32 %word, [%source];
  st.volatile.global.u32 [%target], %word;
  membar.sys;
done:
  ret;
}
)ptx";

}  // namespace torch_peer::nvidia
