// Downloads the cluster's diagnostic bundle. A plain link could not send the key.

import { explain, request } from "console/api.js";
import { button } from "console/parts.js";
import { announce, redraw } from "console/screen.js";

let busy = false;
let trouble = null;

export const bundleProblem = () => trouble;
export const bundleButton = () => button(busy ? "Gathering…" : "Download bundle", download, { busy });

async function download() {
  [busy, trouble] = [true, null];
  redraw();
  try {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await (await request("/console/api/bundle")).blob());
    link.download = `baton-bundle-${new Date().toISOString().replace(/[-:]|\.\d+/g, "")}.tar.gz`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    announce("The bundle is downloaded.");
  } catch (error) {
    trouble = `No bundle was made. ${explain(error)}`;
  }
  busy = false;
  redraw();
}
