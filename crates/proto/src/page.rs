//! Paging of list calls.

/// The number of items that a request's `page_size` stands for.
pub fn size(requested: u32) -> usize {
    if requested == 0 {
        100
    } else {
        requested.min(1000) as usize
    }
}

/// A page ends once it holds this many bytes, which keeps it under gRPC's usual limit on a message.
pub const MAX_BYTES: usize = 2 << 20;

/// Cuts `items` down to one page, and says whether any were left out.
pub fn cut<T: prost::Message>(items: &mut Vec<T>, size: usize) -> bool {
    let mut bytes = 0;
    let fitting = items.iter().take(size).take_while(|item| {
        bytes += item.encoded_len();
        bytes <= MAX_BYTES
    });
    let kept = fitting.count().max(1);
    let more = items.len() > kept;
    items.truncate(kept);
    more
}
