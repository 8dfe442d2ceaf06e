/** The environment variables and files that a sandbox needs in order to use the gateway. */
export interface NetworkSetup {
  readonly env: Readonly<Record<string, string>>;
  /** These files are mounted read-only. */
  readonly files: readonly { readonly path: string; readonly content: Buffer }[];
}
