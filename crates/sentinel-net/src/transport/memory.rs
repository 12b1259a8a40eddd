//! Controls when glibc's allocator returns freed memory to the operating system.

#![allow(unsafe_code)]

/// Raises the allocator's trim threshold to 8 MiB.
///
/// By default, glibc trims the heap when 128 KiB at its top is free. A transfer frees more than that per write, which
/// would cause a page fault for every 4 KiB transferred.
pub fn configure_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: each call sets an allocator parameter, for which any value is valid.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        // Setting one threshold disables the dynamic adjustment of the other, whose default is smaller than hyper's
        // buffers.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Returns free heap pages to the operating system, which glibc does not do automatically for a fragmented heap.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes the allocator's locks and releases only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
