// Discover: groups of similar rows that fit no label, one at a time.

import { call, server } from "../api.js";
import { pickLabel } from "../dialogs.js";
import { actions, button, counted, empty, h, heading } from "../dom.js";
import { tickHint, tickList } from "../rows.js";
import { decide, show } from "../screen.js";

export const discover = { title: "Discover", key: "D", busy: "Looking for groups…", draw };

async function draw({ groups, place = 0 }) {
  groups ??= (await call("groups")).groups;
  const title = heading(
    server.status.labels.length ? "Rows that fit no label" : "Groups of similar rows",
    "If a group is about one thing, give it a name. Untick any row that does not belong.",
  );
  if (!groups.length) {
    const { read, rows } = server.status;
    const why =
      read < rows
        ? "The rows are still being read."
        : "The rows fit your labels, or are all unlike.";
    const onward = button("Label rows", "Enter", () => show("label"), { class: "primary" });
    return [title, empty("No group stands out", why, onward)];
  }
  const group = groups[place];
  const go = (at) => show("discover", { groups, place: (at + groups.length) % groups.length });
  const name = button("Name this group…", "Enter", nameGroup, { class: "primary" });
  const { list, chosen } = tickList(group.rows, (ticked) => {
    name.disabled = !ticked;
  });

  async function nameGroup() {
    const found = await pickLabel("Name this group");
    if (!found) return;
    const others = groups.filter((each) => each !== group);
    const rest = others.length ? { groups: others, place: place % others.length } : {};
    const values = { rows: chosen(found.label), new: found.isNew ? [found.label] : [] };
    decide("label_rows", values, () => show("discover", rest));
  }

  const part = group.size > group.rows.length ? `, of which ${group.rows.length} typical ones` : "";
  return [
    title,
    actions(
      h("h2", {}, `Group ${place + 1} of ${groups.length}`),
      h("p", { class: "quiet" }, `${counted(group.size, "row")}${part}`),
      groups.length > 1 && [
        button("Previous", "P", () => go(place - 1)),
        button("Next group", "T", () => go(place + 1)),
      ],
    ),
    list,
    h("div", { class: "actions sticky" }, name, tickHint()),
  ];
}
