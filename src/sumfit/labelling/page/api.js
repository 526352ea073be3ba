// Calls to sumfit. Each reply brings the status, which is kept here.

/** The latest status, and whether sumfit could be reached. It announces each "change". */
export const server = Object.assign(new EventTarget(), { status: null, cutOff: null });

const CUT_OFF =
  "sumfit has stopped. All that you did before is saved. Start it again to go on here.";
let sent = 0;
let latest = 0;

/** Make a call and return its reply: an object, or a file as a Blob. Throw if it is refused. */
export async function call(name, values = {}) {
  const number = ++sent;
  const response = await fetch(`api/${name}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(values),
  }).catch(() => {
    announce({ cutOff: CUT_OFF });
    throw new Error("That did not reach sumfit.");
  });
  if (response.headers.get("content-type") !== "application/json") return response.blob();
  const reply = await response.json();
  if (response.status === 403) announce({ cutOff: reply.detail });
  if (!response.ok) {
    throw Object.assign(new Error(reply.detail), { isStale: response.status === 409 });
  }
  if (number > latest) {
    latest = number;
    announce({ status: reply.status, cutOff: null });
  }
  return reply;
}

function announce(news) {
  Object.assign(server, news).dispatchEvent(new Event("change"));
}
