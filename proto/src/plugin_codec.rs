//! prost's codec for the plugins' APIs, with [a limit](crate::limits) on what a message may hold.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

use crate::limits::check_plugin_message;

pub(crate) struct PluginCodec<Sent, Received>(ProstCodec<Sent, Received>);

pub(crate) struct PluginDecoder<Received>(PhantomData<Received>);

impl<Sent, Received> Default for PluginCodec<Sent, Received> {
    fn default() -> Self {
        Self(ProstCodec::new())
    }
}

impl<Sent, Received> Codec for PluginCodec<Sent, Received>
where
    Sent: Message + Send + 'static,
    Received: Message + Default + Send + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = PluginDecoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        PluginDecoder(PhantomData)
    }
}

impl<Received: Message + Default> Decoder for PluginDecoder<Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        check_plugin_message(&message)
            .map_err(|excess| Status::resource_exhausted(format!("the message has {excess}")))?;
        let decoded =
            Received::decode(message).map_err(|error| Status::internal(error.to_string()));
        decoded.map(Some)
    }
}
