//! Protobuf for gRPC, with a look at a caller's request before it is decoded.
//!
//! Files make a request large, and two bytes on the wire can be hundreds in memory. So all but the
//! files' bytes is measured first.

use prost::{
    Message, Name,
    bytes::Buf,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::MessageDescriptor;
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::{
    Code, Failure,
    json::served,
    limits::{MAX_PLAIN_BYTES, too_large_without_files},
};

/// Several times what the longest history has.
const MAX_NESTED_MESSAGES: usize = 100_000;

/// What the generated clients and servers use.
pub struct BoundedCodec<T, U>(ProstCodec<T, U>);

/// The decoder of a [`BoundedCodec`].
pub struct BoundedDecoder<U>(ProstDecoder<U>);

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self(ProstCodec::default())
    }
}

impl<T, U> Codec for BoundedCodec<T, U>
where
    T: Message + Send + 'static,
    U: Name + Default + Send + 'static,
{
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = BoundedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(self.0.decoder())
    }
}

impl<U: Name + Default> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        if buffer.remaining() > MAX_NESTED_MESSAGES
            && let Some(request) = public_request(&U::full_name())
        {
            check(&request, buffer.chunk())?;
        }
        self.0.decode(buffer)
    }

    fn buffer_settings(&self) -> BufferSettings {
        self.0.buffer_settings()
    }
}

fn public_request(name: &str) -> Option<MessageDescriptor> {
    served().find_map(|service| {
        let mut requests = service.methods().map(|method| method.input());
        requests.find(|request| request.full_name() == name)
    })
}

fn check(descriptor: &MessageDescriptor, encoded: &[u8]) -> Result<(), Failure> {
    let mut measure = Measure::default();
    // Decoding stops at the same fault, and names it.
    measure.add(descriptor, encoded);
    if encoded.len() - measure.file_bytes > MAX_PLAIN_BYTES {
        return Err(too_large_without_files());
    }
    if measure.messages > MAX_NESTED_MESSAGES {
        let cause = format!("the request has more than {MAX_NESTED_MESSAGES} parts");
        return Err(Code::RequestTooLarge.because(cause));
    }
    Ok(())
}

#[derive(Default)]
struct Measure {
    file_bytes: usize,
    messages: usize,
}

impl Measure {
    /// `None` at a fault in the encoding.
    fn add(&mut self, descriptor: &MessageDescriptor, mut encoded: &[u8]) -> Option<()> {
        self.messages += 1;
        while !encoded.is_empty() && self.messages <= MAX_NESTED_MESSAGES {
            let (number, wire_type) = decode_key(&mut encoded).ok()?;
            let field = descriptor.get_field(number);
            let Some(field) = field.filter(|_| wire_type == WireType::LengthDelimited) else {
                skip_field(wire_type, number, &mut encoded, DecodeContext::default()).ok()?;
                continue;
            };
            let length = decode_varint(&mut encoded).ok()?;
            let value = encoded.split_off(..usize::try_from(length).ok()?)?;
            if field.full_name() == "retinue.v1.File.data" {
                self.file_bytes += value.len();
            } else if let Some(nested) = field.kind().as_message() {
                self.add(nested, value)?;
            }
        }
        Some(())
    }
}
