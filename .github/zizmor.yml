rules:
  # The action installs the toolkit from the checkout, where the weekly job has added a release.
  self-repository:
    disable: true
