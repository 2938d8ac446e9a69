//! What an open send waits for.

use super::SendChannel;
use crate::protocol::requests::RequestIndex;
use crate::stats::open::{Direction, OpenRequest, WaitsFor};

impl SendChannel {
    pub(in crate::protocol) fn describe(&self, index: RequestIndex) -> OpenRequest {
        let request = self.requests.get(index);
        let mut open = OpenRequest::new(Direction::Send, WaitsFor::Network);
        open.tag = Some(request.tag());
        open.size = request.sizes().next().map(|len| len as u64);
        if self.matcher.waiting().iter().any(|it| it.request == index) {
            open.waits_for = WaitsFor::PeerToPost;
            open.unmatched_tag = self.matcher.oldest_offer().map(|it| it.advert.tag.get());
        }
        open
    }
}
