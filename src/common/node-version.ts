/** The error message for a Node release that cannot run Cordon, or undefined. */
export const NODE_VERSION_ERROR =
  parseInt(process.versions.node) >= 26
    ? undefined
    : `Cordon needs Node 26 or newer, and ${process.execPath} is ${process.version}.`;
